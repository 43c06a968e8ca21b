-- Lists that would otherwise read every ending or every approval.

-- Its condition is ROLLED_BACK of filters.py, which explains it.
create index rollbacks on statewatch.entries (at, seq)
    where ending is not null and not rehearse and records > 0 and strpos(
        body, '"end":{"at":"' || split_part(body, '"', 6) || '","committed":false'
    ) > 0;
create index passes_cut_short on statewatch.entries (at)
    where verdict = 'pass' and ending in ('error', 'abandoned', 'truncated');
create index rehearsals on statewatch.entries (run) where rehearse;
create index approvals_by_closing on statewatch.approvals (coalesce(decided_at, expires_at), id);
