-- What rules need of the database, above all the rows that row security hides from the agent.
--
-- A rule runs as the gated role with row_security off, where a hidden row is an error. One that
-- meets this error is run again as the reader: a role that nobody can log in as or become, and that
-- may only select what a gated role may. The way to it is `read_unhidden`, which answers to a
-- sidecar's secret alone. The reader has BYPASSRLS if `init` can give that. If not, it gets a policy
-- of its own on each table, and `hiding` says where that is not enough.

-- Null until `init` has found a need for one. A restore without owners leaves none.
create function statewatch.reader() returns regrole
language sql stable
return (
    select proowner::regrole from pg_catalog.pg_proc
    where proname = 'read_as_reader' and pronamespace = 'statewatch'::regnamespace
        and starts_with(pg_get_userbyid(proowner), 'statewatch_rules_')
);

-- The relations in which a role may not see every row, each with the table whose policies do that.
-- With `opened`, as it will be once every table has the reader's policy. `among` narrows the tables.
create function statewatch.hiding(viewer oid, opened boolean, among oid[] default null)
returns table (relation oid, secured oid)
language plpgsql stable
set search_path = pg_catalog, pg_temp
set jit = off
set plan_cache_mode = force_generic_plan
as $$
begin
    return query
    with recursive views as not materialized (
        select d.refobjid as source, v.oid, v.relowner, coalesce((
            select option_value::boolean from pg_options_to_table(v.reloptions)
            where option_name = 'security_invoker'
        ), false) as invoker
        from pg_depend d
        join pg_rewrite w on d.classid = 'pg_rewrite'::regclass and w.oid = d.objid
        join pg_class v on v.oid = w.ev_class and v.relkind = 'v'
        where d.refclassid = 'pg_class'::regclass
    ), tables as (
        select oid, relowner, relforcerowsecurity as forced from pg_class
        where relrowsecurity and (among is null or oid = any (among))
    ), found (relation, secured) as (
        select t.oid, t.oid from tables t
        where statewatch.is_filtered(viewer, t.relowner, t.forced) and (
            exists (
                select from pg_policy
                where polrelid = t.oid and not polpermissive and polcmd in ('r', '*')
                    and polqual is not null and polroles && array[0, viewer]
            ) or not (opened or exists (
                select from pg_policy
                where polrelid = t.oid and polname = 'statewatch_rules' and polroles = array[viewer]
            ))
        )
        union
        -- An ordinary view reads its tables as its owner.
        select v.oid, t.oid from tables t join views v on v.source = t.oid
        where not v.invoker and statewatch.is_filtered(v.relowner, t.relowner, t.forced)
        union
        select v.oid, f.secured from found f join views v on v.source = f.relation
        where v.invoker or f.relation <> f.secured
    )
    table found;
end $$;

-- Whether the policies of a table with row security apply to a role.
create function statewatch.is_filtered(viewer oid, owner oid, forced boolean) returns boolean
language sql stable
return (forced or not pg_has_role(viewer, owner, 'usage')) and not exists (
    select from pg_catalog.pg_roles where oid = viewer and (rolsuper or rolbypassrls)
);

-- Whether the owner of some SECURITY DEFINER function is subject to a table's policies.
create function statewatch.has_filtered_definer() returns boolean
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
begin
    return exists (
        select from (
            select distinct proowner from pg_proc
            where oid >= 16384 and prosecdef and prorettype <> 'trigger'::regtype
                and pronamespace <> 'statewatch'::regnamespace
        ) as definers, pg_class
        where relrowsecurity and statewatch.is_filtered(proowner, relowner, relforcerowsecurity)
    );
end $$;

-- Whose rules a caller asks about: its own if it is gated, or else those of every gated role.
create function statewatch.asking_roles() returns setof oid
language sql stable
begin atomic
    select r.oid from statewatch.gated_roles g join pg_catalog.pg_roles r on r.rolname = g.role
    where g.role = session_user or session_user not in (select role from statewatch.gated_roles);
end;

-- Each row of a rule's query, as record text. `query` has its parameters as $1[1], $1[2]...
create function statewatch.read_unhidden(secret text, query text, params text[], path text)
returns setof text
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    reader oid := statewatch.reader();
    locked oid[];
    hidden regclass;
begin
    perform from statewatch.gate_keys where digest = sha256(decode(secret, 'hex'));
    if not found or not exists (select from statewatch.gated_roles where role = session_user) then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    elsif reader is null or current_setting('transaction_read_only') = 'off' then
        raise insufficient_privilege using message = 'statewatch: rules cannot read hidden rows';
    elsif (select rolbypassrls from pg_roles where oid = reader) then
        return query select * from statewatch.read_as_reader(query, params, path, false, false);
        return;
    end if;
    -- A definer function reads as its owner. If some owner is subject to policies, row security
    -- goes off once the query is planned, so that a function fails where it would have missed rows.
    return query select * from statewatch.read_as_reader(
        query, params, path, true, not statewatch.has_filtered_definer()
    );
    -- A migration may have come since `init`. What the query has read, it still has locked.
    locked := array(
        select relation from pg_lock_status()
        where pid = pg_backend_pid() and mode = 'AccessShareLock' and relation is not null
    );
    select relation into hidden from statewatch.hiding(reader, false, locked)
    where relation = any (locked) and has_any_column_privilege(reader, relation, 'select');
    if found then
        raise insufficient_privilege using
            message = format('row security hides rows of %s; run statewatch init', hidden);
    end if;
end $$;

-- For `policy check`: whether the reader sees all of a relation, or else what to do if row security
-- keeps rules from it.
create function statewatch.rules_access(wanted regclass, out unhidden boolean, out obstacle text)
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
declare
    reader regrole := statewatch.reader();
begin
    unhidden := reader is not null and has_table_privilege(reader, wanted, 'select')
        and wanted not in (select relation from statewatch.hiding(reader, false));
    if unhidden or not exists (
        select from statewatch.asking_roles() as gated, statewatch.hiding(gated, false)
        where relation = wanted
    ) then
        return;
    end if;
    select case
        when reader is null then 'run statewatch init again, as an owner that has CREATEROLE'
        when h.secured is null then 'let the gated role select from it, and run statewatch init again'
        when h.secured <> wanted then format('read %s itself, not this view', h.secured::regclass)
        else format('its restrictive policy holds for every role, so name the roles that it is for, '
            'or have a superuser run ALTER ROLE %s BYPASSRLS; then run statewatch init again', reader)
    end into obstacle
    from (select) as one left join statewatch.hiding(reader, true) h on h.relation = wanted;
    obstacle := format('row security hides rows of %s from rules; %s', wanted, obstacle);
end $$;

-- The functions that lead to a table with row security, and the views that call them. `viewer` is
-- the owner as whom they read it, if not the caller. `masks` says that one on the way could keep a
-- hidden row from being an error. PostgreSQL does not record what a body reads, so any word in it
-- counts that is a name.
create function statewatch.secured_callers()
returns table (name text, is_view boolean, secured oid, viewer oid, masks boolean)
language plpgsql stable
set search_path = pg_catalog, pg_temp
set jit = off
as $$
#variable_conflict use_column
begin
    return query
    with recursive tables as (
        select oid, relname, relowner, relforcerowsecurity from pg_class where relrowsecurity
    ), callers as materialized (
        select oid, proname::text as name, false as is_view, prosrc as body,
            case when prosecdef then proowner end as definer,
            concat(prosrc, ' ', array_remove(proconfig, 'row_security=off'))
                ~* '[[:<:]](row_security|exception([[:space:]]+when|[[:space:]]*(--|/[*])))' as masks
        from pg_proc
        where oid >= 16384 and prolang not in (12, 13)  -- internal and C
            and prorettype <> 'trigger'::regtype and pronamespace <> 'statewatch'::regnamespace
            and not pg_is_other_temp_schema(pronamespace)
            and oid not in (
                select objid from pg_depend where classid = 'pg_proc'::regclass and deptype = 'e'
            )
        union all
        select oid, relname, true, '', case when not coalesce((
            select option_value::boolean from pg_options_to_table(reloptions)
            where option_name = 'security_invoker'
        ), false) then relowner end, false
        from pg_class where oid >= 16384 and relkind = 'v' and relpersistence <> 't'
    ), words (caller, word) as materialized (
        select oid, regexp_split_to_table(lower(body), '[^[:alnum:]_$]+') from callers
        union
        select oid, lower(replace((regexp_matches(body, '"((?:[^"]|"")+)"', 'g'))[1], '""', '"'))
        from callers
    ), uses (caller, used) as materialized (
        select caller, oid from words join tables on lower(relname::text) = word
        union
        select caller, oid from words join callers on lower(name) = word
        union
        -- Its statements may be put together from its arguments.
        select c.oid, t.oid from callers c, tables t where masks and body ~* '[[:<:]]execute[[:>:]]'
        union
        select coalesce(ev_class, objid), refobjid
        from pg_depend left join pg_rewrite w on classid = 'pg_rewrite'::regclass and w.oid = objid
        where classid in ('pg_proc'::regclass, 'pg_rewrite'::regclass) and refobjid >= 16384
    ), paths (start, secured, viewer, masks, has_function) as (
        select oid, oid, null::oid, false, false from tables
        union
        select c.oid, p.secured, v.viewer, p.masks or c.masks, has_function or not c.is_view
        from paths p
        join uses on used = p.start
        join callers c on c.oid = caller
        join tables t on t.oid = p.secured,
        -- A view reads its own tables as its owner, but calls functions as its user.
        coalesce(p.viewer, case when not c.is_view or p.start = t.oid then definer end) v (viewer)
        where v.viewer is null or statewatch.is_filtered(v.viewer, relowner, relforcerowsecurity)
    )
    select c.name, c.is_view, p.secured, p.viewer, p.masks
    from paths p join callers c on c.oid = p.start
    where has_function;
end $$;

-- Those of them that a rule cannot use, and why. A sidecar needs only the ones that mask, since the
-- others fail by themselves.
create function statewatch.blind_callers(only_masking boolean)
returns table (name text, is_view boolean, obstacle text)
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
declare
    gated oid[] := array(select statewatch.asking_roles());
    stops_functions boolean := statewatch.has_filtered_definer()
        and not exists (select from pg_roles where oid = statewatch.reader() and rolbypassrls);
begin
    if not exists (select from pg_class where relrowsecurity) then
        return;
    end if;
    return query
    with found as materialized (
        select c.*, format('row security hides rows of %s from %s', secured::regclass, c.name) as fact
        from statewatch.secured_callers() c join pg_class t on t.oid = secured
        where (masks or not only_masking) and exists (
            select from unnest(gated) as caller
            where statewatch.is_filtered(coalesce(viewer, caller), relowner, relforcerowsecurity)
        )
    ), access as materialized (
        select secured, a.obstacle
        from (select distinct secured from found where not masks) as tables,
            statewatch.rules_access(secured) a
    ), explained as (
        select f.name, f.is_view, case
            when masks then fact || ', which would not notice, since it catches errors or sets '
                'row_security; write its query as a define'
            when viewer is not null then format(
                '%s, which reads it as %s; write its query as a define', fact, viewer::regrole)
            when a.obstacle is not null then a.obstacle
            when stops_functions then fact || '; write its query as a define'
        end as why
        from found f left join access a using (secured)
    )
    select e.name, e.is_view, min(why) from explained e where why is not null group by 1, 2;
end $$;

-- The ways in for a gated role. They share a name that is public already, since a sidecar of the
-- first release does not start if the role may call a function of any other.
create function statewatch.look_again(secret text, query text, params text[], path text)
returns setof text
language sql security definer
begin atomic
    select statewatch.read_unhidden(secret, query, params, path);
end;

create function statewatch.look_again(wanted regclass, out unhidden boolean, out obstacle text)
language sql stable security definer
begin atomic
    select * from statewatch.rules_access(wanted);
end;

create function statewatch.look_again(only_masking boolean)
returns table (name text, is_view boolean, obstacle text)
language sql stable security definer
begin atomic
    select * from statewatch.blind_callers(only_masking);
end;

-- The roles that a gated role is or can become, as with `set role authenticated`.
create function statewatch.guises(gated name) returns setof oid
language sql stable
begin atomic
    select oid from pg_catalog.pg_roles where pg_has_role(gated, oid, 'member');
end;

-- The application's tables and views that it can read in one of those.
create function statewatch.readable(gated name) returns setof pg_catalog.pg_class
language plpgsql stable
set search_path = pg_catalog, pg_temp
as $$
declare
    guises oid[] := array(select statewatch.guises(gated));
begin
    return query select * from pg_class c
    where oid >= 16384 and relkind in ('r', 'p', 'v', 'm') and relpersistence <> 't'
        and relnamespace <> 'statewatch'::regnamespace
        and exists (select from unnest(guises) g where has_table_privilege(g, c.oid, 'select'));
end $$;

-- One reader serves all databases of one owner, who may therefore manage it.
create procedure statewatch.create_reader()
language plpgsql
set search_path = pg_catalog, pg_temp
as $outer$
declare
    keeper regrole := (select nspowner from pg_namespace where nspname = 'statewatch');
    reader name := 'statewatch_rules_'
        || left(encode(sha256(convert_to(keeper::text, 'UTF8')), 'hex'), 12);
    grantee text;
begin
    if to_regrole(reader) is null then
        begin
            execute format('create role %I nologin bypassrls', reader);
        exception when insufficient_privilege then
            execute format('create role %I nologin', reader);
        end;
    end if;
    drop function if exists statewatch.read_as_reader;
    create function statewatch.read_as_reader(
        query text, params text[], path text, secured_plan boolean, secured_functions boolean
    ) returns setof text
    language plpgsql security definer
    set search_path = pg_catalog, pg_temp
    set row_security = off
    set cursor_tuple_fraction = 1
    as $$
    declare
        answers refcursor;
        answer text;
    begin
        if not starts_with(current_user, 'statewatch_rules_') then
            raise insufficient_privilege using message = 'statewatch: run statewatch init';
        end if;
        perform set_config('row_security', secured_plan::text, true),
            set_config('search_path', path, true);
        open answers no scroll for execute query using params;
        perform set_config('row_security', secured_functions::text, true);
        loop
            fetch answers into answer;
            exit when not found;
            return next answer;
        end loop;
        close answers;
    end $$;
    -- Giving a function away takes both of these rights. To stay a member would open every row to
    -- the owner, in spite of FORCE ROW LEVEL SECURITY.
    execute format('grant %I to %I', reader, current_user);
    execute format('grant create on schema statewatch to %I', reader);
    execute format('alter function statewatch.read_as_reader owner to %I', reader);
    for grantee in
        select case when a.grantee = 0 then 'public' else a.grantee::regrole::text end
        from pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) a
        where oid = to_regproc('statewatch.read_as_reader')
    loop
        execute format('revoke all on function statewatch.read_as_reader from %s', grantee);
    end loop;
    execute format('grant execute on function statewatch.read_as_reader to %s', keeper);
    execute format('revoke create on schema statewatch from %I', reader);
    execute format('revoke %I from %I', reader, current_user);
end $outer$;

-- All that `init` does for rules and that locks no table.
create procedure statewatch.prepare_rules(gated name)
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    reader regrole;
    command text;
begin
    -- The text of `money` depends on this setting, which costs too much to set where there is none.
    if exists (
        select from pg_attribute
        where attrelid >= 16384 and atttypid in ('money'::regtype, 'money[]'::regtype)
        union all
        select from pg_type where typbasetype in ('money'::regtype, 'money[]'::regtype)
    ) then
        alter function statewatch.capture set lc_monetary from current;
    end if;

    -- Without the schema of a column's type, neither the agent nor a rule has its operators.
    for command in
        select distinct format('grant usage on schema %s to %I', typnamespace::regnamespace, gated)
        from statewatch.readable(gated) c
        join pg_attribute on attrelid = c.oid join pg_type t on t.oid = atttypid
        where (select managed from statewatch.gated_roles where role = gated)
            and not has_schema_privilege(gated, typnamespace, 'usage')
            and has_schema_privilege(typnamespace, 'usage with grant option')
    loop
        execute command;
    end loop;

    if to_regproc('statewatch.read_as_reader') is not null or exists (
        select from statewatch.readable(gated) c
        where not has_table_privilege(gated, c.oid, 'select')
            or c.oid in (select relation from statewatch.hiding(quote_ident(gated)::regrole, false))
    ) then
        begin
            call statewatch.create_reader();
        exception when insufficient_privilege then
            null;  -- Capture works without it, and `doctor` names the rules that do not.
        end;
    end if;
    reader := statewatch.reader();
    for command in
        with hidden as (select relation from statewatch.hiding(reader, true)),
            guises as (select statewatch.guises(gated) as guise)
        select format(
            case when oid in (table hidden) then 'revoke select on %s from %s'
                else 'grant select on %s to %s' end, oid::regclass, reader)
        from statewatch.readable(gated)
        where has_table_privilege(oid, 'select with grant option')
            and has_table_privilege(reader, oid, 'select') = (oid in (table hidden))
        union
        select format('grant usage on schema %s to %s', oid::regnamespace, reader)
        from pg_namespace, guises
        where has_schema_privilege(guise, oid, 'usage') and nspname !~ '^pg_'
            and not has_schema_privilege(reader, oid, 'usage')
            and has_schema_privilege(oid, 'usage with grant option')
        union
        select format('grant execute on routine %s to %s', oid::regprocedure, reader)
        from pg_proc, guises
        where oid >= 16384 and pronamespace <> 'statewatch'::regnamespace
            and has_function_privilege(guise, oid, 'execute')
            and not has_function_privilege(reader, oid, 'execute')
            and has_function_privilege(oid, 'execute with grant option')
    loop
        execute command;
    end loop;
end $$;

-- Gives the reader its policy, if that is all that it lacks. No other role's rows or plans change.
create procedure statewatch.open_to_reader(secured_table regclass)
language plpgsql
set search_path = pg_catalog, pg_temp
as $$
declare
    reader regrole := statewatch.reader();
    alone oid[] := array[secured_table];
begin
    if has_table_privilege(reader, secured_table, 'select')
        and secured_table in (select relation from statewatch.hiding(reader, false, alone))
        and secured_table not in (select relation from statewatch.hiding(reader, true, alone))
    then
        execute format(
            'drop policy if exists statewatch_rules on %1$s;'
            'create policy statewatch_rules on %1$s for select to %2$s using (true)',
            secured_table, reader);
    end if;
end $$;
