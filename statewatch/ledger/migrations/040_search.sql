-- Finding entries by a value in their rows, params or metadata. All of it is derived from the
-- entries, after they are sealed, and none of it is evidence.

-- A term is the hash of a value and the place where it stands. The term 0 marks an entry that could
-- not be indexed, which every search for records has to read.
create table statewatch.entry_terms (
    seq bigint primary key,
    run text collate "C" not null,
    terms bigint[] not null
);
-- Every search reads the whole pending list, so it is kept short.
create index entries_by_term on statewatch.entry_terms using gin (terms)
    with (gin_pending_list_limit = 1024);

-- Every column that an entry's rows have had.
create table statewatch.seen_columns (
    schema text,
    relation text,
    name text,
    base text,
    primary key (schema, relation, name, base)
);

-- The last entry that was indexed. Whoever changes the index locks it.
create table statewatch.index_cursor (
    single boolean primary key check (single),
    seq bigint not null
) with (fillfactor = 10);
insert into statewatch.index_cursor values (true, 0);

-- The application's, as sidecars have seen them: the ledger may be in another database.
create table statewatch.foreign_keys (
    child text[],  -- schema and name
    child_columns text[],
    parent text[],
    parent_columns text[],
    primary key (child, child_columns, parent, parent_columns)
);

-- PostgreSQL refuses \u0000, and any \u that its encoding lacks. So no such escape is decoded:
-- the character DEL takes the place of its backslash.
create function statewatch.defused(json_text text) returns text
language sql immutable
return replace(replace(json_text, E'\\\\', E'\x7fu005c'), E'\\u', E'\x7fu');

-- A text that is sought, as the index spells it. It is given as JSON, in both forms that entries
-- can have.
create function statewatch.sought(utf8 bytea, ascii text) returns text
language sql stable
return statewatch.defused(case
    when getdatabaseencoding() in ('UTF8', 'SQL_ASCII') then convert_from(utf8, 'UTF8') else ascii
end)::json #>> '{}';

-- Spellings that may be one value share a term, such as 2.50 and 2.5. The reader tells them apart.
create function statewatch.cell_term(place text, value text) returns bigint
language sql immutable
return hashtextextended((place || '=' || lower(rtrim(
    case when strpos(value, '.') > 0 then rtrim(rtrim(value, '0'), '.') else value end
))) collate "C", 0);

create function statewatch.pair_term(part text, name text, value text) returns bigint
language sql immutable
return hashtextextended((part || E'\n' || name || E'\n' || value) collate "C", 1);

-- A redacted value also has the term of `redacted:`, which tells that its place has such values.
create function statewatch.row_terms(body text) returns bigint[]
language plpgsql immutable as $$
declare
    most_bytes constant integer := 32 << 20;
    terms bigint[] := '{}';
    tables jsonb;
    rows jsonb;
    change jsonb;
    shape jsonb;
    columns jsonb;
    before jsonb;
    after jsonb;
    prefix text;
    place text;
    value text;
begin
    if octet_length(body) > most_bytes then
        return '{0}';
    end if;
    rows := '{"tables":' || rtrim(statewatch.defused(split_part(body, ', "tables":', 2)), '}') || '}';
    tables := rows -> 'tables';
    rows := rows -> 'rows';
    for number in 0 .. jsonb_array_length(rows) - 1 loop
        change := rows -> number;
        shape := tables -> (change ->> 0)::integer;
        prefix := (shape ->> 0) || '.' || (shape ->> 1) || '.';
        columns := shape -> 2;
        before := change -> 1;
        after := change -> 2;
        for at in 0 .. jsonb_array_length(columns) - 1 loop
            place := prefix || (columns -> at ->> 0);
            foreach value in array array[before ->> at, nullif(after ->> at, before ->> at)] loop
                continue when value is null;
                terms := array_append(terms, statewatch.cell_term(place, value));
                if starts_with(value, 'redacted:') then
                    terms := array_append(terms, statewatch.cell_term(place, 'redacted:'));
                end if;
            end loop;
        end loop;
    end loop;
    return terms;
exception when data_exception or program_limit_exceeded then
    return '{0}';
end $$;

-- Of a run's params, its intents' params and its metadata. Each item of a list counts as a value.
create function statewatch.pair_terms(body text) returns bigint[]
language plpgsql immutable as $$
declare
    data json;
begin
    body := split_part(body, ', "tables":', 1) || case
        when strpos(body, ', "tables":') > 0 then '}}' else ''
    end;
    if strpos(body, '"params":{') = 0 and strpos(body, '"metadata":{') = 0 then
        return '{}';
    end if;
    data := statewatch.defused(body)::json -> 'data';
    data := coalesce(data -> 'run', data);
    return array(
        select statewatch.pair_term(part, pair.key, spelling)
        from (
            values ('params', data -> 'params'), ('metadata', data -> 'metadata')
            union all
            select 'params', intent -> 'params'
            from json_array_elements(data -> 'intents') as stated,
                json_array_elements(stated -> 'intents') as intent
        ) as parts (part, pairs),
            json_each(pairs) as pair,
            json_array_elements_text(case json_typeof(pair.value)
                when 'array' then pair.value else json_build_array(pair.value)
            end) as item,
            unnest(array[item, substring(item from '^redacted:')]) as spelling
        where spelling is not null
    );
exception when data_exception or program_limit_exceeded then
    return '{}';
end $$;

-- It reads the entries that are not indexed yet, and so never lags.
create function statewatch.runs_with_pair(any_of bigint[]) returns text[]
language sql stable set enable_seqscan = off set jit = off
return array(
    select run from statewatch.entry_terms where terms && any_of
    union
    select run from statewatch.entries
    where seq > (select seq from statewatch.index_cursor)
        and seq <= (select seq from statewatch.chain)
        and case when kind in ('open', 'params') or ending is not null
            then statewatch.pair_terms(body) && any_of
        end
);

-- The columns of the `tables` of some entries. What is damaged has none.
create function statewatch.columns_in(tables text) returns setof statewatch.seen_columns
language plpgsql immutable as $$
begin
    return query
    select shape ->> 0, shape ->> 1, its ->> 0, its ->> 2
    from jsonb_array_elements(statewatch.defused(tables)::jsonb) as shape,
        jsonb_array_elements(shape -> 2) as its
    where length(concat(shape ->> 0, shape ->> 1, its ->> 0, its ->> 2)) < 600
        and num_nulls(shape ->> 0, shape ->> 1, its ->> 0, its ->> 2) = 0;
exception when data_exception or program_limit_exceeded then
    return;
end $$;

-- Indexes the next entries, and returns how many are left. Without `wait` it leaves the work to
-- whoever is at it already.
create function statewatch.extend_index(most integer, wait boolean) returns bigint
language plpgsql security definer
set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
    most_bytes constant integer := most * 8192;
    tip constant bigint := (select seq from statewatch.chain);
    done bigint := (select seq from statewatch.index_cursor);
    through bigint;
begin
    if done >= tip then
        return 0;
    elsif wait then
        select seq into done from statewatch.index_cursor for update;
    else
        perform from statewatch.index_cursor where seq = done for update skip locked;
        if not found then
            return tip - done;
        end if;
    end if;
    select coalesce(max(seq), greatest(tip, done)) into through
    from (
        select seq, sum(octet_length(body)) over (order by seq) - octet_length(body) as earlier
        from statewatch.entries where seq > done order by seq limit most
    ) as sized
    where earlier < most_bytes;

    with batch as materialized (
        select seq, run, body,
            kind <> 'approval' and strpos(body, ', "tables":') > 0 as has_rows,
            kind in ('open', 'params') or ending is not null as has_pairs
        from statewatch.entries where seq > done and seq <= through and run is not null
    ), found as materialized (
        select seq, run,
            case when has_rows then statewatch.row_terms(body) end
                || case when has_pairs then statewatch.pair_terms(body) end as terms
        from batch
    ), indexed as (
        insert into statewatch.entry_terms select * from found where terms <> '{}'
        on conflict do nothing
    )
    insert into statewatch.seen_columns
    select distinct seen.*
    from (
        select distinct split_part(split_part(body, ', "tables":', 2), ',"rows":', 1) collate "C"
        from batch where has_rows
    ) as shapes (tables), statewatch.columns_in(tables) as seen
    on conflict do nothing;
    update statewatch.index_cursor set seq = through;
    return greatest(tip - through, 0);
end $$;

create function statewatch.forget_index() returns void
language sql security definer set search_path = pg_catalog, pg_temp
begin atomic
    insert into statewatch.index_cursor values (true, 0) on conflict (single) do update set seq = 0;
    delete from statewatch.entry_terms;
    delete from statewatch.seen_columns;
end;

create function statewatch.prune_index() returns trigger
language plpgsql as $$
begin
    perform from statewatch.index_cursor for update;
    delete from statewatch.entry_terms where seq <= new.pruned_seq;
    return null;
end $$;
create trigger prune_index after update of pruned_seq on statewatch.chain
for each row execute function statewatch.prune_index();

grant select on statewatch.entry_terms, statewatch.seen_columns, statewatch.index_cursor
    to statewatch_ledger;
grant select, insert on statewatch.foreign_keys to statewatch_ledger;
grant execute on function statewatch.defused, statewatch.sought, statewatch.cell_term,
    statewatch.pair_term, statewatch.pair_terms, statewatch.runs_with_pair,
    statewatch.extend_index, statewatch.forget_index to statewatch_ledger;
