-- jsonb puts a space before each key, which made an undo's `tables` look like the start of a
-- decision's rows. Every search for records then had to read every run that was ever undone.
create or replace function statewatch.enter_undo(ending_seq bigint, entry_kind text, undo jsonb)
returns void
language sql
begin atomic
    insert into statewatch.inbox (evidence)
    select convert_to(statewatch.entry(entry_kind, jsonb_build_object(
        'run', run, 'agent', agent, 'workflow', workflow
    ), '{"undo":' || replace(undo::text, ', "tables":', ',"tables":') || '}'), 'UTF8')
    from statewatch.entries where seq = ending_seq;
end;
