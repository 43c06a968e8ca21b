-- The changes that sidecars which read the WAL would give to a run of theirs, by its scope.
-- A row is of use for seconds, and says nothing of what the change was.

create table statewatch.inferences (
    position bigint,  -- of the commit, in the WAL
    relation text collate "C",
    number integer,  -- among the commit's changes to that table; 0 for any of them
    slot text collate "C",  -- the sidecar's
    entered_at timestamptz not null default now(),
    primary key (position, relation, number, slot)
);
create index on statewatch.inferences (entered_at);

grant select, insert, update, delete on statewatch.inferences to statewatch_ledger;
