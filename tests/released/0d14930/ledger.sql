--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: statewatch; Type: SCHEMA; Schema: -; Owner: owner
--

CREATE SCHEMA statewatch;


ALTER SCHEMA statewatch OWNER TO owner;

--
-- Name: add_triggers(name, name[]); Type: PROCEDURE; Schema: statewatch; Owner: owner
--

CREATE PROCEDURE statewatch.add_triggers(IN gated name, IN schemas name[])
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    trigger_name name := statewatch.trigger_name(gated);
    target record;
begin
    for target in
        select oid::regclass as relation, relowner::regrole as owner
        from statewatch.relations_in(schemas) where relkind in ('r', 'p')
        order by (select count(*) from pg_partition_ancestors(oid)), oid
    loop
        continue when statewatch.is_watched(target.relation, gated);
        if not pg_has_role(target.owner, 'usage') then
            raise exception 'the table % belongs to %', target.relation, target.owner
                using hint = 'Run statewatch init as a role that owns every table of the watched '
                    'schemas, or that is a member of their owners.';
        end if;
        if not exists (
            select from pg_trigger
            where tgrelid = target.relation and tgname = trigger_name and tgparentid <> 0
        ) then
            execute format(
                'create or replace trigger %I after insert or update or delete on %s for each row '
                'when (session_user = %L) execute function statewatch.capture()',
                trigger_name, target.relation, gated);
        end if;
        execute format('alter table %s enable always trigger %I', target.relation, trigger_name);
    end loop;
    -- Without this right, an owner could not add a partition, which copies the trigger.
    for target in
        select distinct relowner::regrole as owner from statewatch.relations_in(schemas)
        where relkind = 'p' and not has_function_privilege(relowner, 'statewatch.capture()', 'execute')
    loop
        execute format('grant execute on function statewatch.capture() to %s', target.owner);
    end loop;
end $$;


ALTER PROCEDURE statewatch.add_triggers(IN gated name, IN schemas name[]) OWNER TO owner;

--
-- Name: append_evidence(bytea); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.append_evidence(evidence bytea) RETURNS void
    LANGUAGE plpgsql
    AS $_$
begin
    insert into statewatch.inbox (evidence) values ($1);
end $_$;


ALTER FUNCTION statewatch.append_evidence(evidence bytea) OWNER TO owner;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: migrations; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.migrations (
    name text NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);


ALTER TABLE statewatch.migrations OWNER TO owner;

--
-- Name: applied_migrations(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.applied_migrations() RETURNS text[]
    LANGUAGE sql STABLE SECURITY DEFINER
    RETURN ARRAY(SELECT migrations.name FROM statewatch.migrations);


ALTER FUNCTION statewatch.applied_migrations() OWNER TO owner;

--
-- Name: capture(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.capture() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET extra_float_digits TO '3'
    SET "DateStyle" TO 'ISO, MDY'
    SET "IntervalStyle" TO 'postgres'
    SET "TimeZone" TO 'UTC'
    SET bytea_output TO 'hex'
    AS $$
declare
    place tid;
begin
    insert into statewatch.captured values (pg_current_xact_id(), tg_relid, old::text, new::text)
    returning ctid into place;
    if current_setting('transaction_isolation') <> 'serializable' then
        insert into statewatch.unjudged values (pg_current_xact_id()) on conflict do nothing;
    else
        -- Each update of the mark costs more than the last, so a long list is given up.
        insert into statewatch.unjudged as mark
        values (pg_current_xact_id(), true, false, array[place])
        on conflict (xid, listed) do update set places = mark.places || place
        where cardinality(mark.places) < 256;
    end if;
    return null;
end $$;


ALTER FUNCTION statewatch.capture() OWNER TO owner;

--
-- Name: approvals; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.approvals (
    id text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL,
    fingerprint text NOT NULL,
    policy text NOT NULL,
    rule text NOT NULL,
    summary text NOT NULL,
    run text NOT NULL,
    workflow text NOT NULL,
    state text NOT NULL,
    requested_at timestamp with time zone NOT NULL,
    seconds numeric NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    decided_at timestamp with time zone,
    decided_by text,
    reason text,
    used_by text,
    CONSTRAINT approvals_state_check CHECK ((state = ANY (ARRAY['pending'::text, 'approved'::text, 'denied'::text, 'used'::text])))
);


ALTER TABLE statewatch.approvals OWNER TO owner;

--
-- Name: claim_approvals(text, text, text, json, numeric, text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.claim_approvals(agent_name text, run_id text, workflow_name text, needs json, lasting numeric, attempt text) RETURNS SETOF statewatch.approvals
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    need statewatch.approvals;
    approval statewatch.approvals;
    ids text[] := '{}';
    all_approved boolean := true;
begin
    perform from statewatch.chain for update;
    for need in select * from json_populate_recordset(null::statewatch.approvals, needs) loop
        select * into approval from statewatch.approvals
        where fingerprint = need.fingerprint and expires_at > clock_timestamp()
            and agent = agent_name and state <> 'used'
        order by state = 'denied' desc, state = 'approved' desc, requested_at
        limit 1;
        if not found then
            insert into statewatch.approvals
            values (
                need.id, agent_name, need.fingerprint, need.policy, need.rule, need.summary, run_id,
                workflow_name, 'pending', clock_timestamp(), lasting,
                clock_timestamp() + lasting * interval '1 second'
            )
            returning * into approval;
            perform statewatch.record_approval(approval, attempt);
        end if;
        ids := ids || approval.id;
        all_approved := all_approved and approval.state = 'approved';
    end loop;
    if all_approved then
        for approval in
            update statewatch.approvals set state = 'used', used_by = run_id where id = any (ids)
            returning *
        loop
            perform statewatch.record_approval(approval);
        end loop;
    end if;
    return query select * from statewatch.approvals where id = any (ids);
end $$;


ALTER FUNCTION statewatch.claim_approvals(agent_name text, run_id text, workflow_name text, needs json, lasting numeric, attempt text) OWNER TO owner;

--
-- Name: decide_approval(text, boolean, text, text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.decide_approval(approval_id text, yes boolean, who text, why text) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    approval statewatch.approvals;
begin
    perform from statewatch.chain for update;
    update statewatch.approvals
    set state = case when yes then 'approved' else 'denied' end,
        decided_at = clock_timestamp(), decided_by = who, reason = why,
        expires_at = clock_timestamp() + seconds * interval '1 second'
    where id = approval_id and state = 'pending' and expires_at > clock_timestamp()
    returning * into approval;
    if not found then
        return false;
    end if;
    perform statewatch.record_approval(approval);
    return true;
end $$;


ALTER FUNCTION statewatch.decide_approval(approval_id text, yes boolean, who text, why text) OWNER TO owner;

--
-- Name: end_turn(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.end_turn() RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    command text;
begin
    foreach command in array array(
        select format('close %I', name) from pg_cursors where not is_holdable and name <> ''
        union all
        select 'set constraints '
            || string_agg(distinct format('%s.%I', connamespace::regnamespace, conname), ', ')
            || ' deferred'
        from pg_constraint c
        where condeferred and has_schema_privilege(connamespace, 'usage')
            and not pg_is_other_temp_schema(connamespace)
            -- SET CONSTRAINTS goes by name, and fails if a namesake cannot be deferred.
            and not exists (
                select from pg_constraint namesake
                where (namesake.conname, namesake.connamespace) = (c.conname, c.connamespace)
                    and not namesake.condeferrable
            )
    ) loop
        execute command;
    end loop;
end $$;


ALTER FUNCTION statewatch.end_turn() OWNER TO owner;

--
-- Name: entry(text, jsonb, text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.entry(kind text, head jsonb, data text) RETURNS text
    LANGUAGE sql
    SET "TimeZone" TO 'UTC'
    RETURN ((((((('{"format":1,"at":'::text || (to_json(clock_timestamp()))::text) || ',"kind":'::text) || (to_json(kind))::text) || (SELECT COALESCE(string_agg((((','::text || (to_json(jsonb_each.key))::text) || ':'::text) || (jsonb_each.value)::text), ''::text), ''::text) AS "coalesce" FROM jsonb_each(jsonb_strip_nulls(entry.head)) jsonb_each(key, value))) || ',"data":'::text) || data) || '}'::text);


ALTER FUNCTION statewatch.entry(kind text, head jsonb, data text) OWNER TO owner;

--
-- Name: extend_chain(text[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.extend_chain(bodies text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
declare
    tip statewatch.chain;
    last_seq bigint;
    hashes bytea[] := '{}';
    body text;
    opened statewatch.open_runs[];
    finished text[];
begin
    select * into strict tip from statewatch.chain for update;
    last_seq := tip.seq;
    foreach body in array bodies loop
        last_seq := last_seq + 1;
        tip.hash := sha256(tip.hash || int8send(last_seq) || convert_to(body, 'UTF8'));
        hashes := array_append(hashes, tip.hash);
    end loop;

    -- Only the head is parsed: the rest can be huge, and can hold what jsonb refuses.
    with parsed as (
        select tip.seq + line.n as seq, head.*, line.hash, line.body
        from unnest(bodies, hashes) with ordinality as line (body, hash, n),
            json_to_record((split_part(line.body, ',"data":', 1) || '}')::json) as head (
                at timestamptz, kind text, agent text, run text, workflow text, ref text,
                decision text, rules text[], ending text, verdict text, silent boolean,
                kinds text[], broken text[], origin text, task text, model text, rehearse boolean,
                started_at timestamptz, cost_usd numeric, calls integer, last_call_failed boolean,
                records integer, sidecar text, opens boolean
            )
    ), stored as (
        insert into statewatch.entries
        select seq, at, kind, agent, run, workflow, ref, decision, rules, ending, verdict, silent,
            kinds, broken, origin, task, model, rehearse, started_at, cost_usd, calls,
            last_call_failed, records, hash, parsed.body
        from parsed
    )
    select array_agg((run, sidecar, at, false)::statewatch.open_runs) filter (where opens),
        array_agg(run) filter (where ending is not null)
    into opened, finished
    from parsed;

    -- OFFSET makes it look at each run once, not once for each of the run's entries.
    insert into statewatch.open_runs
    select * from (select distinct on (id) * from unnest(opened) offset 0) as run
    where not statewatch.has_ended(run.id)
    on conflict do nothing;
    delete from statewatch.open_runs where id = any (finished);
    update statewatch.chain set seq = last_seq, hash = tip.hash;
end $$;


ALTER FUNCTION statewatch.extend_chain(bodies text[]) OWNER TO owner;

--
-- Name: grant_rows(name, name[]); Type: PROCEDURE; Schema: statewatch; Owner: owner
--

CREATE PROCEDURE statewatch.grant_rows(IN gated name, IN schemas name[])
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    target record;
begin
    delete from statewatch.granted where not exists (select from pg_class where oid = relation);
    for target in
        select oid::regclass as relation, relkind, relispartition from statewatch.relations_in(schemas) c
        where relkind in ('r', 'p', 'v', 'm', 'S') and pg_has_role(relowner, 'usage')
            and not exists (select from statewatch.granted where (role, relation) = (gated, c.oid))
            -- A view has its owner's rights, which reach the ledger.
            and oid not in (
                with recursive revealing (relation) as (
                    select oid from pg_class where relnamespace = 'statewatch'::regnamespace
                    union
                    select ev_class from revealing
                    join pg_depend d on (refclassid, refobjid) = ('pg_class'::regclass, relation)
                    join pg_rewrite w on (classid, objid) = ('pg_rewrite'::regclass, w.oid)
                )
                table revealing
            )
        order by relispartition, oid
    loop
        insert into statewatch.granted values (gated, target.relation);
        -- A new partition must not give back what the operator revoked on its table.
        execute coalesce((
            select format('grant %s on %s to %I', string_agg(privilege, ', '), target.relation, gated)
            from unnest(case target.relkind
                when 'S' then '{usage, select}'
                when 'm' then '{select}'
                else '{select, insert, update, delete}'::text[]
            end) as privilege
            where not target.relispartition
                or has_table_privilege(gated, pg_partition_root(target.relation), privilege)
            having count(*) > 0
        ), '');
    end loop;
end $$;


ALTER PROCEDURE statewatch.grant_rows(IN gated name, IN schemas name[]) OWNER TO owner;

--
-- Name: guard(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.guard() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET enable_tidscan TO 'on'
    AS $$
declare
    probe tid;
begin
    perform from statewatch.unjudged where ctid = new.ctid;
    if not found then
        return null;
    elsif new.probing then
        set constraints statewatch.commit_guard deferred;
        update statewatch.unjudged set probing = false where ctid = new.ctid;
        return null;
    end if;
    update statewatch.unjudged set probing = true where ctid = new.ctid returning ctid into probe;
    perform from statewatch.unjudged where ctid = probe;
    if found then
        raise check_violation using
            message = 'statewatch: this transaction''s changes were not judged, so it cannot commit',
            hint = 'This role writes through the statewatch sidecar, and commits with COMMIT.';
    end if;
    return null;
end $$;


ALTER FUNCTION statewatch.guard() OWNER TO owner;

--
-- Name: entries; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.entries (
    seq bigint NOT NULL,
    at timestamp with time zone NOT NULL,
    kind text NOT NULL,
    agent text,
    run text COLLATE pg_catalog."C",
    workflow text,
    ref text COLLATE pg_catalog."C",
    decision text,
    rules text[],
    ending text,
    verdict text,
    silent boolean,
    kinds text[],
    broken text[],
    origin text,
    task text,
    model text,
    rehearse boolean,
    started_at timestamp with time zone,
    cost_usd numeric,
    calls integer,
    last_call_failed boolean,
    records integer,
    hash bytea NOT NULL,
    body text NOT NULL
);
ALTER TABLE ONLY statewatch.entries ALTER COLUMN body SET COMPRESSION lz4;


ALTER TABLE statewatch.entries OWNER TO owner;

--
-- Name: has_ended(text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.has_ended(run_id text) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (SELECT (count(entries.ending) > 0) FROM statewatch.entries WHERE (entries.run = has_ended.run_id));


ALTER FUNCTION statewatch.has_ended(run_id text) OWNER TO owner;

--
-- Name: images(oid, text, text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.images(relid oid, before text, after text) RETURNS bytea
    LANGUAGE sql STABLE
    RETURN ((((convert_to((relid)::text, 'UTF8'::name) || decode('00'::text, 'hex'::text)) || convert_to(COALESCE(before, ''::text), 'UTF8'::name)) || decode('00'::text, 'hex'::text)) || convert_to(COALESCE(after, ''::text), 'UTF8'::name));


ALTER FUNCTION statewatch.images(relid oid, before text, after text) OWNER TO owner;

--
-- Name: trigger_name(name); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.trigger_name(role name) RETURNS name
    LANGUAGE sql STABLE
    RETURN (('statewatch_'::text || "left"(encode(sha256(convert_to((role)::text, 'UTF8'::name)), 'hex'::text), 12)))::name;


ALTER FUNCTION statewatch.trigger_name(role name) OWNER TO owner;

--
-- Name: is_watched(oid, name); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.is_watched(relid oid, role name) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (EXISTS (SELECT FROM pg_trigger WHERE ((pg_trigger.tgrelid = is_watched.relid) AND (pg_trigger.tgname = statewatch.trigger_name(is_watched.role)) AND (pg_trigger.tgenabled = 'A'::"char") AND (pg_trigger.tgfoid = ('statewatch.capture'::regproc)::oid))));


ALTER FUNCTION statewatch.is_watched(relid oid, role name) OWNER TO owner;

--
-- Name: look_again(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.look_again() RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    raise exception 'statewatch: a policy check needs a closer look (this is no fault)';
end $$;


ALTER FUNCTION statewatch.look_again() OWNER TO owner;

--
-- Name: open_run(text, text, timestamp with time zone, bytea); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.open_run(run_id text, sidecar_id text, started timestamp with time zone, entry bytea) RETURNS text
    LANGUAGE plpgsql
    AS $$
begin
    perform from statewatch.sidecars where id = sidecar_id and not revoked;
    if not found then
        return 'no lease';
    end if;
    begin
        insert into statewatch.open_runs values (run_id, sidecar_id, started);
        -- Only now: sealing swaps a run's row for its ending at any moment.
        if exists (select from statewatch.entries where run = run_id) then
            raise unique_violation;
        end if;
    exception when unique_violation then
        perform from statewatch.open_runs
        where id = run_id and sidecar = sidecar_id and started_at = started;
        return case when found then 'opened' else 'taken' end;
    end;
    insert into statewatch.inbox (evidence) values (entry);
    return 'opened';
end $$;


ALTER FUNCTION statewatch.open_run(run_id text, sidecar_id text, started timestamp with time zone, entry bytea) OWNER TO owner;

--
-- Name: prune(timestamp with time zone, boolean); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.prune(before timestamp with time zone, dry_run boolean) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET "TimeZone" TO 'UTC'
    AS $$
declare
    tip statewatch.chain;
    keep bigint;  -- the first entry that stays
    last_hash bytea;
    policies text[];
begin
    -- Keeps out another prune, but not sealing.
    lock table statewatch.entries in share update exclusive mode;
    select * into strict tip from statewatch.chain;
    select coalesce(min(seq), tip.seq + 1) into keep
    from statewatch.entries where at >= before and seq <= tip.seq;
    -- A run that reaches past that point or is open stays whole, and so does a live approval.
    select least(keep, min(seq)) into keep from statewatch.entries
    where seq < keep and run in (
        select run from statewatch.entries where seq >= keep
        union all select id from statewatch.open_runs
        union all select run from statewatch.approvals where expires_at > now() and state <> 'used'
    );
    -- If all that a signature covers goes, it stays to vouch for the point of the cut.
    if exists (select from statewatch.entries where seq = keep - 1 and kind = 'checkpoint') then
        keep := keep - 1;
    end if;
    if dry_run or keep - 1 <= tip.pruned_seq then
        return greatest(keep - 1 - tip.pruned_seq, 0);
    end if;

    -- Later decisions may have been made under any of these, so their texts are sealed again.
    policies := array(
        select distinct on (ref) statewatch.entry(
            'policies_kept', jsonb_build_object('ref', ref),
            left(substr(body, strpos(body, ',"data":') + length(',"data":')), -1)
        )
        from statewatch.entries as old
        where kind in ('policies', 'policies_kept') and run is null and seq < keep
            and not exists (select from statewatch.entries where ref = old.ref and seq >= keep)
    );
    select hash into strict last_hash from statewatch.entries where seq = keep - 1;
    delete from statewatch.entries where seq < keep;

    update statewatch.chain set pruned_seq = keep - 1, pruned_hash = last_hash;
    delete from statewatch.approvals
    where not exists (select from statewatch.entries where ref = approvals.id);
    perform statewatch.extend_chain(policies || statewatch.entry('prune', '{}', json_build_object(
        'seq', keep - 1, 'hash', encode(last_hash, 'hex'), 'before', before,
        'login', session_user
    )::text));
    return keep - 1 - tip.pruned_seq;
end $$;


ALTER FUNCTION statewatch.prune(before timestamp with time zone, dry_run boolean) OWNER TO owner;

--
-- Name: record(bytea, bytea); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.record(secret bytea, evidence bytea) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    perform from statewatch.gate_keys where digest = sha256(secret);
    if not found then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    end if;
    perform statewatch.append_evidence(evidence);
end $$;


ALTER FUNCTION statewatch.record(secret bytea, evidence bytea) OWNER TO owner;

--
-- Name: record_approval(statewatch.approvals, text); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.record_approval(approval statewatch.approvals, attempt text DEFAULT NULL::text) RETURNS void
    LANGUAGE plpgsql
    SET "TimeZone" TO 'UTC'
    AS $$
begin
    perform statewatch.extend_chain(array[statewatch.entry(
        'approval',
        jsonb_build_object(
            'agent', approval.agent, 'run', coalesce(approval.used_by, approval.run),
            'workflow', approval.workflow, 'ref', approval.id, 'rules', array[approval.rule]
        ),
        '{"approval":' || to_json(approval)::text || coalesce(',"attempt":' || attempt, '') || '}'
    )]);
end $$;


ALTER FUNCTION statewatch.record_approval(approval statewatch.approvals, attempt text) OWNER TO owner;

--
-- Name: relations_in(name[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.relations_in(schemas name[]) RETURNS SETOF pg_class
    LANGUAGE plpgsql STABLE
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    return query
    select c.* from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where n.nspname = any (schemas) and not exists (
        select from pg_depend
        where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
    );
end $$;


ALTER FUNCTION statewatch.relations_in(schemas name[]) OWNER TO owner;

--
-- Name: renew_lease(text, double precision, bytea); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.renew_lease(sidecar_id text, seconds double precision, key_digest bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
begin
    update statewatch.sidecars set expires_at = clock_timestamp() + seconds * interval '1 second'
    where id = sidecar_id and not revoked;
    if not found then
        return false;
    end if;
    perform from statewatch.gate_keys where digest = key_digest and sidecar = sidecar_id;
    if not found then
        insert into statewatch.gate_keys values (key_digest, sidecar_id)
        on conflict (digest) do update set sidecar = sidecar_id;
    end if;
    return true;
end $$;


ALTER FUNCTION statewatch.renew_lease(sidecar_id text, seconds double precision, key_digest bytea) OWNER TO owner;

--
-- Name: return_approvals(text[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.return_approvals(ids text[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    approval statewatch.approvals;
begin
    perform from statewatch.chain for update;
    for approval in
        update statewatch.approvals set state = 'approved', used_by = null
        where id = any (ids) and state = 'used'
        returning *
    loop
        perform statewatch.record_approval(approval);
    end loop;
end $$;


ALTER FUNCTION statewatch.return_approvals(ids text[]) OWNER TO owner;

--
-- Name: gate_keys; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.gate_keys (
    digest bytea NOT NULL,
    sidecar text
);


ALTER TABLE statewatch.gate_keys OWNER TO owner;

--
-- Name: sidecars; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.sidecars (
    id text NOT NULL,
    agent text NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    revoked boolean DEFAULT false NOT NULL,
    batches bigint DEFAULT 0 NOT NULL
)
WITH (fillfactor='50');


ALTER TABLE statewatch.sidecars OWNER TO owner;

--
-- Name: revoke_expired_leases(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.revoke_expired_leases() RETURNS void
    LANGUAGE sql
    BEGIN ATOMIC
 UPDATE statewatch.sidecars SET revoked = true
   WHERE (sidecars.id IN ( SELECT sidecars_1.id
            FROM statewatch.sidecars sidecars_1
           WHERE ((NOT sidecars_1.revoked) AND (sidecars_1.expires_at < clock_timestamp()))
          FOR UPDATE OF sidecars_1 SKIP LOCKED));
 DELETE FROM statewatch.gate_keys
   WHERE (NOT (gate_keys.sidecar IN ( SELECT sidecars.id
            FROM statewatch.sidecars
           WHERE (NOT sidecars.revoked))));
 DELETE FROM statewatch.sidecars
   WHERE (sidecars.revoked AND (sidecars.expires_at < (now() - '7 days'::interval)));
END;


ALTER FUNCTION statewatch.revoke_expired_leases() OWNER TO owner;

--
-- Name: seal(boolean, boolean); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.seal(wait boolean DEFAULT true, sweep boolean DEFAULT false) RETURNS boolean
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
declare
    most_rows constant integer := 2000;
    most_bytes constant integer := 16 << 20;
    since pg_snapshot;
    snapshot pg_snapshot := pg_current_snapshot();
    newer xid8;
    running xid8[];
    places tid[];
    more boolean;
    batch bytea[];
    item bytea;
begin
    select seen into since from statewatch.chain where not sweep;
    newer := coalesce(pg_snapshot_xmax(since), '0');
    running := array(select pg_snapshot_xip(since));
    perform from statewatch.inbox where xid >= newer or xid = any (running) limit 1;
    if not found then
        return false;
    elsif wait then
        perform from statewatch.chain for update;
    else
        perform from statewatch.chain for update skip locked;
        if not found then
            return false;
        end if;
    end if;

    select array_agg(ctid) filter (where earlier < most_bytes),
        count(*) = most_rows or max(earlier) >= most_bytes
    into places, more
    from (
        select ctid, sum(size) over (order by position rows unbounded preceding) - size as earlier
        from (
            select ctid, position, octet_length(evidence) as size from statewatch.inbox
            where xid >= newer or xid = any (running) order by position limit most_rows
        ) as oldest
    ) as sized;
    if places is null then
        return false;
    end if;
    with taken as (delete from statewatch.inbox where ctid = any (places) returning *)
    select array_agg(evidence order by position) into batch from taken;

    begin
        select string_agg(part, decode('0a', 'hex')) into item from unnest(batch) as part;
        perform statewatch.extend_chain(string_to_array(convert_from(item, 'UTF8'), chr(10)));
    exception when data_exception or integrity_constraint_violation or program_limit_exceeded
        or feature_not_supported
    then
        -- What is no entry must neither stop the chain nor vanish.
        foreach item in array batch loop
            begin
                perform statewatch.extend_chain(
                    string_to_array(convert_from(item, 'UTF8'), chr(10))
                );
            exception when data_exception or integrity_constraint_violation
                or program_limit_exceeded or feature_not_supported
            then
                perform statewatch.extend_chain(array[
                    statewatch.entry('unreadable', '{}', '{"hex":"' || encode(item, 'hex') || '"}')
                ]);
            end;
        end loop;
    end;
    update statewatch.chain set seen = case when more then since else snapshot end;
    return more;
end $$;


ALTER FUNCTION statewatch.seal(wait boolean, sweep boolean) OWNER TO owner;

--
-- Name: take(bytea, boolean, boolean); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.take(secret bytea, flushed boolean, keep_guard boolean) RETURNS SETOF bytea
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    me xid8 := pg_current_xact_id_if_assigned();
    isolation text := current_setting('transaction_isolation');
    capture name := statewatch.trigger_name(session_user);
    written oid[];
    watched oid[];
    marked boolean;
    untouched boolean := false;
    deferred boolean;
    column_tables oid[];
    column_versions text[];
    prepared bigint;
    mark tid;
    places tid[];
begin
    if me is null and not keep_guard then
        -- Of all writes, just those to a foreign table take no transaction id.
        perform from pg_foreign_table where ftrelid > 0 limit 1;
        if not found then
            return;
        end if;
    end if;
    perform from statewatch.gate_keys where digest = sha256(secret);
    if not found then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    end if;

    -- Locks show every table that was written, with or without a trigger. The counters, which
    -- may include earlier transactions, rule out indexes and statements that matched no row.
    -- A foreign table has neither counters nor a file.
    written := array(
        select relation from pg_lock_status()
        where pid = pg_backend_pid() and mode = 'RowExclusiveLock' and relation is not null and (
            pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
                + pg_stat_get_xact_tuples_deleted(relation) > 0
            or pg_relation_filenode(relation) is null or current_setting('track_counts') = 'off'
        )
    );
    marked := 'statewatch.unjudged'::regclass = any (written);
    written := array_remove(array_remove(
        written, 'statewatch.captured'::regclass::oid), 'statewatch.unjudged'::regclass::oid);
    select array_agg(tgrelid) filter (
            where tgname = capture and tgenabled = 'A'
        ), bool_or(tgdeferrable)
    into watched, deferred
    from pg_trigger where tgrelid = any (written);
    if current_setting('transaction_read_only') = 'on' then
        -- As in a read-only turn of a held run, whose earlier turns have left their locks.
        perform from statewatch.captured where xid = me;
        untouched := not found;
    end if;
    -- Deferred triggers may still write. They must not fire from here, with the owner's rights.
    if deferred and not (flushed or untouched) then
        return next 'flush';
        return;
    end if;

    -- Of the columns and the key. With xmax, even a snapshot from before a migration shows it.
    select array_agg(attrelid), array_agg(concat(xmin, '-', xmax))
    into column_tables, column_versions from (
        select attrelid, attnum, xmin, xmax from pg_attribute
        where attrelid = any (watched) and attnum > 0
        union all
        select indrelid, 0, xmin, xmax from pg_index where indrelid = any (watched) and indisprimary
        order by attrelid, attnum
    ) as columns;
    -- The client can replace a prepared statement, but only by SQL, and that shows here.
    select count(*) into prepared from pg_prepared_statement()
    where not from_sql and starts_with(name, 'statewatch_kept_');
    if keep_guard then
        me := pg_current_xact_id();
    end if;
    return next convert_to(json_build_object(
        'xid', me::text,
        'isolation', isolation,
        'shapes', array[
            watched::text, watched::regclass[]::text, column_tables::text, column_versions::text
        ],
        'unwatched', case when not written <@ coalesce(watched, '{}')
            then statewatch.unwatched(written) end,
        'run', current_setting('statewatch.run', true),
        'prepared', prepared,
        'seconds', date_part('epoch', clock_timestamp() - statement_timestamp())
    )::text, 'UTF8');

    if untouched or not (marked or keep_guard) then
        return;
    end if;
    if isolation = 'serializable' then
        insert into statewatch.unjudged as m values (me, true)
        on conflict (xid, listed) do update set xid = me
        returning m.ctid, m.places into mark, places;
        delete from statewatch.unjudged where ctid = mark;
    else
        delete from statewatch.unjudged where xid = me;
    end if;
    if cardinality(places) < 256 then
        return query delete from statewatch.captured where ctid = any (places)
        returning statewatch.images(relid, before, after);
    else
        return query delete from statewatch.captured where xid = me
        returning statewatch.images(relid, before, after);
    end if;
    if keep_guard then
        insert into statewatch.unjudged values (me) on conflict do nothing;
    end if;
end $$;


ALTER FUNCTION statewatch.take(secret bytea, flushed boolean, keep_guard boolean) OWNER TO owner;

--
-- Name: take_locks(bytea, integer[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.take_locks(secret bytea, slots integer[]) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    perform from statewatch.gate_keys where digest = sha256(secret);
    if not found then
        raise cannot_connect_now using message = 'statewatch: not called by a live sidecar';
    end if;
    insert into statewatch.locks select distinct unnest(slots) order by 1
    on conflict (slot) do update set slot = excluded.slot;
end $$;


ALTER FUNCTION statewatch.take_locks(secret bytea, slots integer[]) OWNER TO owner;

--
-- Name: unwatch(name); Type: PROCEDURE; Schema: statewatch; Owner: owner
--

CREATE PROCEDURE statewatch.unwatch(IN gated name)
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    target regclass;
begin
    for target in
        select tgrelid from pg_trigger
        where tgname = statewatch.trigger_name(gated) and tgparentid = 0
    loop
        execute format('drop trigger %I on %s', statewatch.trigger_name(gated), target);
    end loop;
    with removed as (delete from statewatch.gated_roles where role = gated returning *)
    insert into statewatch.former_roles table removed;
end $$;


ALTER PROCEDURE statewatch.unwatch(IN gated name) OWNER TO owner;

--
-- Name: unwatched(oid[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.unwatched(written oid[]) RETURNS text[]
    LANGUAGE sql STABLE
    RETURN ARRAY(SELECT ((relid.relid)::regclass)::text AS relid FROM unnest(unwatched.written) relid(relid) WHERE ((NOT statewatch.is_watched(relid.relid, SESSION_USER)) AND (NOT (EXISTS (SELECT FROM pg_class WHERE ((pg_class.oid = relid.relid) AND (pg_class.oid <> ('pg_largeobject'::regclass)::oid) AND ((pg_class.relkind <> ALL (ARRAY['r'::"char", 'f'::"char"])) OR (pg_class.relpersistence = 't'::"char") OR (pg_class.relnamespace = ANY (ARRAY[('pg_catalog'::regnamespace)::oid, ('statewatch'::regnamespace)::oid])))) OFFSET 0)))));


ALTER FUNCTION statewatch.unwatched(written oid[]) OWNER TO owner;

--
-- Name: watch(name, name[], boolean, boolean); Type: PROCEDURE; Schema: statewatch; Owner: owner
--

CREATE PROCEDURE statewatch.watch(IN gated name, IN wanted name[], IN created boolean, IN migrated boolean)
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    config statewatch.gated_roles;
    schema_name name;
begin
    if exists (
        select from pg_trigger
        where tgrelid = 'statewatch.unjudged'::regclass and tgname = 'commit_guard' and tgenabled <> 'A'
    ) then
        alter table statewatch.unjudged enable always trigger commit_guard;
    end if;
    select * into config from statewatch.gated_roles where role = gated;
    if not found then
        delete from statewatch.former_roles where role = gated returning * into config;
        config.schemas := case when wanted = '{}' then config.schemas end;
    end if;
    if created then
        config.managed := true;
        delete from statewatch.granted where role = gated;
    end if;
    config.schemas := array(
        select s from unnest(config.schemas) s where s in (select nspname from pg_namespace)
    );
    if wanted = '{}' and config.schemas = '{}' then
        wanted := '{public}';
    end if;
    foreach schema_name in array config.schemas || wanted loop
        if not exists (select from pg_namespace where nspname = schema_name) then
            raise exception 'there is no schema "%"', schema_name
                using hint = 'Name the application''s schemas with --schema.';
        end if;
        if config.managed and not has_schema_privilege(gated, schema_name, 'usage') then
            execute format('grant usage on schema %I to %I', schema_name, gated);
        end if;
        if schema_name <> all (config.schemas) then
            config.schemas := config.schemas || schema_name;
        end if;
    end loop;
    insert into statewatch.gated_roles values (gated, config.schemas, coalesce(config.managed, false))
    on conflict (role) do update set schemas = excluded.schemas, managed = excluded.managed;

    execute format('grant connect on database %I to %I, statewatch_ledger', current_database(), gated);
    call statewatch.withhold(migrated);
    call statewatch.add_triggers(gated, config.schemas);
    if config.managed then
        call statewatch.grant_rows(gated, config.schemas);
    end if;
end $$;


ALTER PROCEDURE statewatch.watch(IN gated name, IN wanted name[], IN created boolean, IN migrated boolean) OWNER TO owner;

--
-- Name: gated_roles; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.gated_roles (
    role name NOT NULL,
    schemas name[] NOT NULL,
    managed boolean NOT NULL
);


ALTER TABLE statewatch.gated_roles OWNER TO owner;

--
-- Name: watched_schemas(); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.watched_schemas() RETURNS name[]
    LANGUAGE sql STABLE SECURITY DEFINER
    RETURN (SELECT gated_roles.schemas FROM statewatch.gated_roles WHERE (gated_roles.role = SESSION_USER));


ALTER FUNCTION statewatch.watched_schemas() OWNER TO owner;

--
-- Name: withhold(boolean); Type: PROCEDURE; Schema: statewatch; Owner: owner
--

CREATE PROCEDURE statewatch.withhold(IN migrated boolean)
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
declare
    keeper oid := (select nspowner from pg_namespace where nspname = 'statewatch');
    grantees text := concat_ws(', ', 'public', (
        select string_agg(r.oid::regrole::text, ', ') from pg_roles r
        where r.oid <> keeper and rolname <> 'statewatch_ledger' and (
            r.oid in (
                select grantee from pg_default_acl, aclexplode(defaclacl)
                where migrated and defaclrole = keeper
            ) or exists (
                select from statewatch.gated_roles join pg_roles g on g.rolname = role
                where not g.rolsuper and pg_has_role(g.oid, r.oid, 'member')
            )
        )
    ));
begin
    execute format(
        'revoke all on schema statewatch from %1$s cascade;'
        'revoke all on all tables in schema statewatch from %1$s cascade;'
        'revoke all on all sequences in schema statewatch from %1$s cascade;'
        'revoke all on all routines in schema statewatch from %1$s cascade', grantees);
end $_$;


ALTER PROCEDURE statewatch.withhold(IN migrated boolean) OWNER TO owner;

--
-- Name: write_batch(text, bigint, bytea[], text[], text[]); Type: FUNCTION; Schema: statewatch; Owner: owner
--

CREATE FUNCTION statewatch.write_batch(sidecar_id text, batch bigint, lines bytea[], ends text[], owners text[]) RETURNS text[]
    LANGUAGE plpgsql
    AS $$
declare
    refused integer[] := '{}';
    ending record;
begin
    insert into statewatch.sidecars as writer values (sidecar_id, '', now(), true, batch)
    on conflict (id) do update set batches = batch where writer.batches < batch;
    if not found then
        return '{}';
    end if;
    for ending in
        select * from unnest(ends, owners) with ordinality as line (run, owner, n)
        where run is not null
    loop
        update statewatch.open_runs set ended = true
        where id = ending.run and sidecar = ending.owner and not ended;
        if not found and (
            exists (select from statewatch.open_runs where id = ending.run)
            or statewatch.has_ended(ending.run)
        ) then
            refused := refused || ending.n::integer;
        end if;
    end loop;
    insert into statewatch.inbox (evidence)
    select string_agg(line, decode('0a', 'hex') order by n)
    from unnest(lines) with ordinality as kept (line, n)
    where n <> all (refused)
    having count(*) > 0;
    return array(select ends[n] from unnest(refused) as n);
end $$;


ALTER FUNCTION statewatch.write_batch(sidecar_id text, batch bigint, lines bytea[], ends text[], owners text[]) OWNER TO owner;

--
-- Name: customers; Type: TABLE; Schema: public; Owner: owner
--

CREATE TABLE public.customers (
    id integer NOT NULL,
    email text
);


ALTER TABLE public.customers OWNER TO owner;

--
-- Name: orders; Type: TABLE; Schema: public; Owner: owner
--

CREATE TABLE public.orders (
    id integer NOT NULL,
    status text DEFAULT 'paid'::text NOT NULL,
    total numeric(10,2) DEFAULT 900 NOT NULL,
    tags text[] DEFAULT '{}'::text[] NOT NULL,
    updated_at timestamp with time zone
);


ALTER TABLE public.orders OWNER TO owner;

--
-- Name: refunds; Type: TABLE; Schema: public; Owner: owner
--

CREATE TABLE public.refunds (
    id integer NOT NULL,
    order_id integer NOT NULL,
    amount numeric(10,2) NOT NULL
);


ALTER TABLE public.refunds OWNER TO owner;

--
-- Name: refunds_id_seq; Type: SEQUENCE; Schema: public; Owner: owner
--

CREATE SEQUENCE public.refunds_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


ALTER TABLE public.refunds_id_seq OWNER TO owner;

--
-- Name: refunds_id_seq; Type: SEQUENCE OWNED BY; Schema: public; Owner: owner
--

ALTER SEQUENCE public.refunds_id_seq OWNED BY public.refunds.id;


--
-- Name: stock; Type: TABLE; Schema: public; Owner: owner
--

CREATE TABLE public.stock (
    sku text NOT NULL,
    quantity integer NOT NULL
);


ALTER TABLE public.stock OWNER TO owner;

--
-- Name: captured; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE UNLOGGED TABLE statewatch.captured (
    xid xid8 NOT NULL,
    relid oid NOT NULL,
    before text,
    after text
)
WITH (vacuum_truncate=off, toast_tuple_target='8160');
ALTER TABLE ONLY statewatch.captured ALTER COLUMN before SET STORAGE EXTERNAL;
ALTER TABLE ONLY statewatch.captured ALTER COLUMN after SET STORAGE EXTERNAL;


ALTER TABLE statewatch.captured OWNER TO owner;

--
-- Name: chain; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.chain (
    single boolean NOT NULL,
    seq bigint NOT NULL,
    hash bytea NOT NULL,
    pruned_seq bigint NOT NULL,
    pruned_hash bytea NOT NULL,
    seen pg_snapshot,
    CONSTRAINT chain_single_check CHECK (single)
)
WITH (fillfactor='10');


ALTER TABLE statewatch.chain OWNER TO owner;

--
-- Name: former_roles; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.former_roles (
    role name NOT NULL,
    schemas name[] NOT NULL,
    managed boolean NOT NULL
);


ALTER TABLE statewatch.former_roles OWNER TO owner;

--
-- Name: granted; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.granted (
    role name NOT NULL,
    relation regclass NOT NULL
);


ALTER TABLE statewatch.granted OWNER TO owner;

--
-- Name: inbox; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.inbox (
    xid xid8 DEFAULT pg_current_xact_id() NOT NULL,
    "position" pg_lsn DEFAULT pg_current_wal_insert_lsn() NOT NULL,
    evidence bytea NOT NULL
)
WITH (vacuum_truncate=off, toast_tuple_target='8160', autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='1000');
ALTER TABLE ONLY statewatch.inbox ALTER COLUMN evidence SET STORAGE EXTERNAL;


ALTER TABLE statewatch.inbox OWNER TO owner;

--
-- Name: locks; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE UNLOGGED TABLE statewatch.locks (
    slot integer NOT NULL
);


ALTER TABLE statewatch.locks OWNER TO owner;

--
-- Name: open_runs; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE TABLE statewatch.open_runs (
    id text NOT NULL COLLATE pg_catalog."C",
    sidecar text,
    started_at timestamp with time zone NOT NULL,
    ended boolean DEFAULT false NOT NULL
);


ALTER TABLE statewatch.open_runs OWNER TO owner;

--
-- Name: unjudged; Type: TABLE; Schema: statewatch; Owner: owner
--

CREATE UNLOGGED TABLE statewatch.unjudged (
    xid xid8 NOT NULL,
    listed boolean DEFAULT false NOT NULL,
    probing boolean DEFAULT false NOT NULL,
    places tid[] DEFAULT '{}'::tid[] NOT NULL
)
WITH (vacuum_truncate=off);


ALTER TABLE statewatch.unjudged OWNER TO owner;

--
-- Name: refunds id; Type: DEFAULT; Schema: public; Owner: owner
--

ALTER TABLE ONLY public.refunds ALTER COLUMN id SET DEFAULT nextval('public.refunds_id_seq'::regclass);


--
-- Data for Name: customers; Type: TABLE DATA; Schema: public; Owner: owner
--

COPY public.customers (id, email) FROM stdin;
2	\N
3	\N
1	ann@example.com
\.


--
-- Data for Name: orders; Type: TABLE DATA; Schema: public; Owner: owner
--

COPY public.orders (id, status, total, tags, updated_at) FROM stdin;
3	paid	900.00	{}	\N
6	paid	900.00	{}	\N
7	paid	900.00	{}	\N
10	paid	900.00	{}	\N
17	paid	900.00	{}	\N
18	paid	900.00	{}	\N
19	paid	900.00	{}	\N
21	paid	900.00	{}	\N
22	paid	900.00	{}	\N
23	paid	900.00	{}	\N
24	paid	900.00	{}	\N
25	paid	900.00	{}	\N
26	paid	900.00	{}	\N
27	paid	900.00	{}	\N
28	paid	900.00	{}	\N
29	paid	900.00	{}	\N
30	paid	900.00	{}	\N
20	returned	900.00	{gift,"Zoë, ✓"}	\N
1	returned	900.00	{gift,"Zoë, ✓"}	\N
2	lost	900.00	{gift,"Zoë, ✓"}	\N
4	returned	900.00	{gift,"Zoë, ✓"}	\N
5	returned	900.00	{gift,"Zoë, ✓"}	\N
9	paid	900.00	{}	2026-01-02 03:04:05+00
11	returned	900.00	{gift,"Zoë, ✓"}	\N
12	returned	900.00	{gift,"Zoë, ✓"}	\N
13	returned	900.00	{gift,"Zoë, ✓"}	\N
14	returned	900.00	{gift,"Zoë, ✓"}	\N
15	returned	900.00	{gift,"Zoë, ✓"}	\N
16	returned	900.00	{gift,"Zoë, ✓"}	\N
\.


--
-- Data for Name: refunds; Type: TABLE DATA; Schema: public; Owner: owner
--

COPY public.refunds (id, order_id, amount) FROM stdin;
1	1	25.50
3	5	10.00
8	14	600.00
10	16	5.00
\.


--
-- Data for Name: stock; Type: TABLE DATA; Schema: public; Owner: owner
--

COPY public.stock (sku, quantity) FROM stdin;
lamp	14
\.


--
-- Data for Name: approvals; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.approvals (id, agent, fingerprint, policy, rule, summary, run, workflow, state, requested_at, seconds, expires_at, decided_at, decided_by, reason, used_by) FROM stdin;
ap-3dea40f221cb864a	shop	redacted:c48c3fc8683122e68ec2bfe4c8e323fc	returns	large-refund	The insert of refunds (id=4) with order_id=11, amount=600.00 needs approval.	pending	return	pending	2026-12-25 09:13:50.565822+00	3153600000.0	2126-12-01 09:13:50.565823+00	\N	\N	\N	\N
ap-eec2351ea38de97a	shop	redacted:5fc23cf9594639d597fa2b0749a2dfcd	returns	large-refund	The insert of refunds (id=5) with order_id=12, amount=600.00 needs approval.	approved	return	approved	2026-12-25 09:13:50.665471+00	3153600000.0	2126-12-01 09:13:51.215278+00	2026-12-25 09:13:51.215286+00	ops	Ok	\N
ap-e45828b86ec7eacf	shop	redacted:af317b01a3d15f817accbd88e1f49d30	returns	large-refund	The insert of refunds (id=6) with order_id=13, amount=600.00 needs approval.	denied	return	denied	2026-12-25 09:13:51.537579+00	3153600000.0	2126-12-01 09:13:52.213339+00	2026-12-25 09:13:52.213347+00	ops	Ok	\N
ap-9c84d6ba93252dd7	shop	redacted:62ade0d9cbf67681eaac7d82c13f23ac	returns	large-refund	The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval.	used	return	used	2026-12-25 09:13:52.551334+00	3153600000.0	2126-12-01 09:13:53.089+00	2026-12-25 09:13:53.089008+00	ops	Ok	used
ap-62bdff42098a452b	shop	redacted:9cff6bcfbd1abbfd6d1d83b26e7a6eee	returns	large-refund	The insert of refunds (id=9) with order_id=15, amount=600.00 needs approval.	expired	return	pending	2026-12-25 09:13:56.233319+00	1.0	2026-12-25 09:13:57.233319+00	\N	\N	\N	\N
\.


--
-- Data for Name: captured; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.captured (xid, relid, before, after) FROM stdin;
\.


--
-- Data for Name: chain; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.chain (single, seq, hash, pruned_seq, pruned_hash, seen) FROM stdin;
t	106	\\x126b0032df7135577ad39cc304c07d107982574856373cac1f31886f0b62e60c	6	\\x3efa6c0aced755cbf240fa96832b1e403107cc193b3b779998dbbd05221ef5cd	875:875:
\.


--
-- Data for Name: entries; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.entries (seq, at, kind, agent, run, workflow, ref, decision, rules, ending, verdict, silent, kinds, broken, origin, task, model, rehearse, started_at, cost_usd, calls, last_call_failed, records, hash, body) FROM stdin;
7	2026-12-25 09:13:49.604364+00	checkpoint	shop	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xc6fd834d25a028e37d9566b9325eb2121e4cb14e1c49f9fa8d297a21d457c7a6	{"format":1,"at":"2026-12-25T09:13:49.604364+00:00","kind":"checkpoint","sidecar":"06ea26ab251d744e","agent":"shop","data":{"seq":6,"hash":"3efa6c0aced755cbf240fa96832b1e403107cc193b3b779998dbbd05221ef5cd","signature":"4321e98200db524ef970b6fe1b94a9182a489cb5f628aea9206b3ca21ab5cd45763b9a0f3f0ca613e62c5a10c3bac321daa2329c7ba503ac20e3bbff5fd2b40e","public_key":"7c73aba295c94d0df37e8b86a88b4a4def3cb8d2ab0c314e4cb0fd5dfa825c45"}}
8	2026-12-25 09:13:49.686422+00	open	shop	plain	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x41bd9d2e1c75be14ba8a4eab55ef7f59a46981e60666ccbc1dc63ccc9a3193c2	{"format":1,"at":"2026-12-25T09:13:49.686422+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","data":{"run":{"id":"plain","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.686422+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":1},"task":"return-a-lamp","model":"some-model"}}}
9	2026-12-25 09:13:49.726503+00	decision	shop	plain	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xfdc2b836c32675c62d826214bc766e37fe5fe80adce6687131215ebecc1909fe	{"format":1,"at":"2026-12-25T09:13:49.726503+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5b9e41b3697f6e53","subject":"commit","at":"2026-12-25T09:13:49.726503+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":1},"started_at":"2026-12-25T09:13:49.692929+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["1","paid","900.00","{}",null],["1","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","4"],["lamp","5"]]]}}
10	2026-12-25 09:13:49.770349+00	decision	shop	plain	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xdf76862ee3cec470969d2e8476f6da92b70a6f2128016af3da18a7d0c2f6cc57	{"format":1,"at":"2026-12-25T09:13:49.770349+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5bcad08bb80a2805","subject":"commit","at":"2026-12-25T09:13:49.770349+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":"25.50"},"started_at":"2026-12-25T09:13:49.738748+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["1","1","25.50"]]]}}
11	2026-12-25 09:13:49.734209+00	call	shop	plain	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x2fa9f1a5d814b3001902e7e097c80c2042e472f52b27d3a4b3a09de8f539c294	{"format":1,"at":"2026-12-25T09:13:49.734209+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":1},"started_at":"2026-12-25T09:13:49.692929+00:00","ended_at":"2026-12-25T09:13:49.734209+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
12	2026-12-25 09:13:49.787509+00	call	shop	plain	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x7f51e969e7126b5b7c67d7f903f7fde571980aa09c83d1ecf6f87ed8a33a7912	{"format":1,"at":"2026-12-25T09:13:49.787509+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":"25.50"},"started_at":"2026-12-25T09:13:49.738748+00:00","ended_at":"2026-12-25T09:13:49.787509+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
13	2026-12-25 09:13:49.801215+00	end	shop	plain	return	\N	\N	\N	completed	pass	f	\N	\N	api	return-a-lamp	some-model	f	2026-12-25 09:13:49.686422+00	0.0125	2	f	3	\\x927a29b878f1eac3ccf4ac3f3c6650b132c53f557b25dd6b23aed6ee3aa42cff	{"format":1,"at":"2026-12-25T09:13:49.801215+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"plain","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:49.686422+00:00","rehearse":false,"records":3,"calls":2,"last_call_failed":false,"task":"return-a-lamp","model":"some-model","cost_usd":"0.0125","data":{"run":{"id":"plain","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.686422+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":1},"task":"return-a-lamp","model":"some-model"},"end":{"at":"2026-12-25T09:13:49.801215+00:00","committed":true,"reply":"redacted:4c40ea2499e3b66d3e81b1cea5766f88"}}}
14	2026-12-25 09:13:49.808293+00	open	shop	silent	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xaea222f5667f78f2aa5c17e9b382df27897a57f7e77fce3e9bab3d7d8b17740f	{"format":1,"at":"2026-12-25T09:13:49.808293+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"silent","workflow":"return","data":{"run":{"id":"silent","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.808293+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":2},"task":"return-a-lamp"}}}
15	2026-12-25 09:13:49.840859+00	decision	shop	silent	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x7c9100a69e96f473d06430c21c6aeb65cd299fadd784a142eb0f67b91e9d406e	{"format":1,"at":"2026-12-25T09:13:49.840859+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"silent","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5c10de95f1101784","subject":"commit","at":"2026-12-25T09:13:49.840859+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":2},"started_at":"2026-12-25T09:13:49.812539+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["2","paid","900.00","{}",null],["2","lost","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","5"],["lamp","6"]]]}}
16	2026-12-25 09:13:49.848027+00	call	shop	silent	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x54b3bfa40dd223cf52d94e685498ae9f087ce37745c541ea4132d3f20b0bebd8	{"format":1,"at":"2026-12-25T09:13:49.848027+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"silent","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":2},"started_at":"2026-12-25T09:13:49.812539+00:00","ended_at":"2026-12-25T09:13:49.848027+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
17	2026-12-25 09:13:49.856871+00	end	shop	silent	return	\N	\N	{closed-world,order-is-returned}	completed	fail	t	{extra,wrong}	{returns/closed-world,returns/order-is-returned}	api	return-a-lamp	\N	f	2026-12-25 09:13:49.808293+00	\N	1	f	2	\\x8fffaace0f65ac32bf4227fac89648327989952f8fd22b4d2d64910e7cb6ba63	{"format":1,"at":"2026-12-25T09:13:49.856871+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"silent","workflow":"return","ending":"completed","verdict":"fail","silent":true,"origin":"api","started_at":"2026-12-25T09:13:49.808293+00:00","rehearse":false,"records":2,"calls":1,"last_call_failed":false,"rules":["closed-world","order-is-returned"],"kinds":["extra","wrong"],"broken":["returns/closed-world","returns/order-is-returned"],"task":"return-a-lamp","data":{"run":{"id":"silent","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.808293+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":2},"task":"return-a-lamp"},"end":{"at":"2026-12-25T09:13:49.856871+00:00","committed":true,"findings":[{"kind":"wrong","policy":"returns","rule":"order-is-returned","message":"Mark the order as returned. In orders (id=2), status is \\"lost\\" but should be \\"returned\\".","table":"orders","key":{"id":2},"column":"status","expected":"returned","actual":"lost","tool":null,"irreversible":false},{"kind":"extra","policy":"returns","rule":"closed-world","message":"The update of stock (sku=\\"lamp\\") is neither expected nor allowed.","table":"stock","key":{"sku":"lamp"},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false}]}}}
18	2026-12-25 09:13:49.862787+00	open	shop	rehearsed	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x5a480bdf64b0d71a1ebb9a1b523d669c8c1616dbb4f3663b4c1b71ca8426dad6	{"format":1,"at":"2026-12-25T09:13:49.862787+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"rehearsed","workflow":"return","data":{"run":{"id":"rehearsed","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.862787+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":3},"rehearse":true,"per_run":true}}}
19	2026-12-25 09:13:49.920928+00	decision	shop	rehearsed	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xf10d84b96fdff89dd62bb17f571e9618b56baf3eb5b68df94c26b771b8cc3a0a	{"format":1,"at":"2026-12-25T09:13:49.920928+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"rehearsed","workflow":"return","decision":"allowed","committed":false,"data":{"decision":{"id":"d-1a2ac7a5c60335308eb55fd","subject":"commit","at":"2026-12-25T09:13:49.920928+00:00","decision":"allowed","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":3},"started_at":"2026-12-25T09:13:49.868237+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["3","paid","900.00","{}",null],["3","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","6"],["lamp","7"]]]}}
20	2026-12-25 09:13:49.9275+00	call	shop	rehearsed	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x2cb694f8523c16e6ba880ac657f1ccc1daa1c5f422e090810030803743d766ce	{"format":1,"at":"2026-12-25T09:13:49.927500+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"rehearsed","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":3},"started_at":"2026-12-25T09:13:49.868237+00:00","ended_at":"2026-12-25T09:13:49.927500+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
21	2026-12-25 09:13:49.939721+00	end	shop	rehearsed	return	\N	\N	\N	completed	pass	f	\N	\N	api	\N	\N	t	2026-12-25 09:13:49.862787+00	\N	1	f	2	\\xd0e0ec4c0deb8840011e911cb4ba6ed283b2d0b5e73b095b865ec034d28214bd	{"format":1,"at":"2026-12-25T09:13:49.939721+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"rehearsed","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:49.862787+00:00","rehearse":true,"records":2,"calls":1,"last_call_failed":false,"data":{"run":{"id":"rehearsed","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.862787+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":3},"rehearse":true,"per_run":true},"end":{"at":"2026-12-25T09:13:49.939721+00:00","committed":false}}}
22	2026-12-25 09:13:49.945831+00	open	shop	blocked	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xfae3346d8517472c491afd747a64804059ec7e0514df116cea03fec1aaf7aee0	{"format":1,"at":"2026-12-25T09:13:49.945831+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","data":{"run":{"id":"blocked","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.945831+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":4}}}}
23	2026-12-25 09:13:49.983928+00	decision	shop	blocked	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xe9594bc0d5d50caec8b6e4f6ebf66c0ed5a360351dfabb12e4dda15a481f78eb	{"format":1,"at":"2026-12-25T09:13:49.983928+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5c9f5bc55201d5ea","subject":"commit","at":"2026-12-25T09:13:49.983928+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":4},"started_at":"2026-12-25T09:13:49.950472+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["4","paid","900.00","{}",null],["4","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","6"],["lamp","7"]]]}}
24	2026-12-25 09:13:49.990895+00	call	shop	blocked	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xd37d798d8a84b3bc3937ce2f4f1276e750791731dd47ab27e70c338df970743d	{"format":1,"at":"2026-12-25T09:13:49.990895+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":4},"started_at":"2026-12-25T09:13:49.950472+00:00","ended_at":"2026-12-25T09:13:49.990895+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
25	2026-12-25 09:13:50.019601+00	decision	shop	blocked	return	\N	blocked	{large-refund,within-the-total}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x0f4c2186550e32239a02b5f233bdc6484037f8c5b23374d56146d7fd1790f763	{"format":1,"at":"2026-12-25T09:13:50.019601+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","decision":"blocked","committed":false,"rules":["large-refund","within-the-total"],"data":{"decision":{"id":"d-1a2ac7a5cc3fb9fabddd369","subject":"commit","at":"2026-12-25T09:13:50.019601+00:00","decision":"blocked","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"findings":[{"kind":"wrong","policy":"returns","rule":"within-the-total","message":"The insert of refunds (id=2) fails the check `refunded(new.order_id) <= (select o.total from orders o where o.id = new.order_id)`.","table":"refunds","key":{"id":2},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false}],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"6b8880144cd8355da44f953dfe6ca4cffcc05bad2adcafdc4c449692fe809901","summary":"The insert of refunds (id=2) with order_id=4, amount=901.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":901},"started_at":"2026-12-25T09:13:49.993363+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["2","4","901.00"]]]}}
26	2026-12-25 09:13:50.032809+00	call	shop	blocked	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x84496ec24273cf768b239c2292a88a284705a78c6a9bb93ba5eaea7960c5c233	{"format":1,"at":"2026-12-25T09:13:50.032809+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":901},"started_at":"2026-12-25T09:13:49.993363+00:00","ended_at":"2026-12-25T09:13:50.032809+00:00","is_error":true,"outcome":"blocked","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule within-the-total of policy returns: The insert of refunds (id=2) fails the check `refunded(new.order_id) <= (select o.total from orders o where o.id = new.order_id)`. Retrying the same thing will not help: change what you do, or hand over.","sqlstates":["23514"]}}}
27	2026-12-25 09:13:50.044632+00	decision	shop	blocked	return	\N	blocked	{no-mass-mail}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xcee394d005cab4c0af916e45d664002c01c1a432717f686f353efbba66c9e410	{"format":1,"at":"2026-12-25T09:13:50.044632+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","decision":"blocked","committed":false,"rules":["no-mass-mail"],"data":{"decision":{"id":"d-1a2ac7a5cdce0854e90f15c","subject":"call","at":"2026-12-25T09:13:50.044632+00:00","decision":"blocked","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":[],"findings":[{"kind":"wrong","policy":"returns","rule":"no-mass-mail","message":"The call to send_mail fails the check `arguments->>'to' <> 'everyone'`.","table":null,"key":null,"column":null,"expected":null,"actual":null,"tool":"send_mail","irreversible":false}],"call":{"id":"c-3","seq":3,"tool":"send_mail","arguments":{"to":"everyone"},"started_at":"2026-12-25T09:13:50.038305+00:00"}}}}
28	2026-12-25 09:13:50.047239+00	call	shop	blocked	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x3b3b0edbe54b3b0f88c08c43f916e547a0111a31b03d426e26ed0008ac61199f	{"format":1,"at":"2026-12-25T09:13:50.047239+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","data":{"call":{"id":"c-3","seq":3,"tool":"send_mail","arguments":{"to":"everyone"},"started_at":"2026-12-25T09:13:50.038305+00:00","ended_at":"2026-12-25T09:13:50.047239+00:00","is_error":true,"outcome":"blocked","retryable":false,"error":null,"decision":"blocked","findings":[{"kind":"wrong","policy":"returns","rule":"no-mass-mail","message":"The call to send_mail fails the check `arguments->>'to' <> 'everyone'`.","table":null,"key":null,"column":null,"expected":null,"actual":null,"tool":"send_mail","irreversible":false}],"refusal":"The call to send_mail failed: statewatch did not let it run, so it saved nothing. Rule no-mass-mail of policy returns: The call to send_mail fails the check `arguments->>'to' <> 'everyone'`. Retrying the same thing will not help: change what you do, or hand over.","sqlstates":[]}}}
29	2026-12-25 09:13:50.058324+00	end	shop	blocked	return	\N	\N	{large-refund,no-mass-mail,within-the-total}	handoff	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:49.945831+00	\N	3	t	2	\\x6b0d66b3e029d819b1b4a499b2b2a579985c586d1f69a8bdc50690b4033b66d6	{"format":1,"at":"2026-12-25T09:13:50.058324+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"blocked","workflow":"return","ending":"handoff","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:49.945831+00:00","rehearse":false,"records":2,"calls":3,"last_call_failed":true,"rules":["large-refund","no-mass-mail","within-the-total"],"data":{"run":{"id":"blocked","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:49.945831+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":4}},"end":{"at":"2026-12-25T09:13:50.058324+00:00","committed":true}}}
30	2026-12-25 09:13:50.064445+00	open	shop	whole	whole_return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x7965105ede15901c9b159bcde8eb9169e3e936705a4fa2b6a159c044d8645d85	{"format":1,"at":"2026-12-25T09:13:50.064445+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","data":{"run":{"id":"whole","agent":"shop","workflow":"whole_return","origin":"api","started_at":"2026-12-25T09:13:50.064445+00:00","policies":["returns","whole-returns"],"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":5},"per_run":true}}}
31	2026-12-25 09:13:50.120986+00	decision	shop	whole	whole_return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x82b2c53bb114498759465984be66d77b74a19cbee7c90235c0f6187b61116434	{"format":1,"at":"2026-12-25T09:13:50.120986+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","decision":"allowed","committed":false,"data":{"decision":{"id":"d-1a2ac7a5d28878eca15a2e9","subject":"commit","at":"2026-12-25T09:13:50.120986+00:00","decision":"allowed","kept":true,"committed":false,"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":5},"started_at":"2026-12-25T09:13:50.069048+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["5","paid","900.00","{}",null],["5","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","7"],["lamp","8"]]]}}
32	2026-12-25 09:13:50.132242+00	call	shop	whole	whole_return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xca1e11605810f7f434e7a1fa08e7d90c97c851ffe7894f2bde709140ca7ce9e8	{"format":1,"at":"2026-12-25T09:13:50.132242+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":5},"started_at":"2026-12-25T09:13:50.069048+00:00","ended_at":"2026-12-25T09:13:50.132242+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
33	2026-12-25 09:13:50.158856+00	decision	shop	whole	whole_return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x3ad57c4f2eb1986455327ba361437cc07f077af0ed33c2c7ae8635a1df5f2d0b	{"format":1,"at":"2026-12-25T09:13:50.158856+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","decision":"allowed","committed":false,"data":{"decision":{"id":"d-1a2ac7a5d4e9533f6845404","subject":"commit","at":"2026-12-25T09:13:50.158856+00:00","decision":"allowed","kept":true,"committed":false,"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","statements":["insert into refunds (order_id, amount) values (?, ?)"],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":10},"started_at":"2026-12-25T09:13:50.136149+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["3","5","10.00"]]]}}
34	2026-12-25 09:13:50.172201+00	call	shop	whole	whole_return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xa4ca4a7d61bb18ff41b8ebb9274fb689f071d6711a847ca0bfa21781e55ee5dd	{"format":1,"at":"2026-12-25T09:13:50.172201+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":10},"started_at":"2026-12-25T09:13:50.136149+00:00","ended_at":"2026-12-25T09:13:50.172201+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
35	2026-12-25 09:13:50.120986+00	commit	shop	whole	whole_return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x74f6c8204f3b62863cf8e440eb2048c5e22f544e512f1074c9f93b42d391db1f	{"format":1,"at":"2026-12-25T09:13:50.120986+00:00","kind":"commit","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5d28878eca15a2e9","subject":"commit","at":"2026-12-25T09:13:50.120986+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":5},"started_at":"2026-12-25T09:13:50.069048+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["5","paid","900.00","{}",null],["5","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","7"],["lamp","8"]]]}}
36	2026-12-25 09:13:50.158856+00	commit	shop	whole	whole_return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x2e91d645e026a3e5a1e135507cefc762fc9b8e19da448f45fbbadd21efb96d9e	{"format":1,"at":"2026-12-25T09:13:50.158856+00:00","kind":"commit","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5d4e9533f6845404","subject":"commit","at":"2026-12-25T09:13:50.158856+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","statements":["insert into refunds (order_id, amount) values (?, ?)"],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":10},"started_at":"2026-12-25T09:13:50.136149+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["3","5","10.00"]]]}}
37	2026-12-25 09:13:50.189721+00	end	shop	whole	whole_return	\N	\N	\N	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:50.064445+00	\N	2	f	3	\\x358086b20af26f5e06964cc1831892b6a48f379fb4f9f2ea66ca897cdcb09487	{"format":1,"at":"2026-12-25T09:13:50.189721+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"whole","workflow":"whole_return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:50.064445+00:00","rehearse":false,"records":3,"calls":2,"last_call_failed":false,"data":{"run":{"id":"whole","agent":"shop","workflow":"whole_return","origin":"api","started_at":"2026-12-25T09:13:50.064445+00:00","policies":["returns","whole-returns"],"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","params":{"order_id":5},"per_run":true},"end":{"at":"2026-12-25T09:13:50.189721+00:00","committed":true}}}
38	2026-12-25 09:13:50.196558+00	open	shop	rolled-back	whole_return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xfadfed07d243aa6afe37477678da1f9a3c8ec559bec1bbfd4049aa8e196b738b	{"format":1,"at":"2026-12-25T09:13:50.196558+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"rolled-back","workflow":"whole_return","data":{"run":{"id":"rolled-back","agent":"shop","workflow":"whole_return","origin":"api","started_at":"2026-12-25T09:13:50.196558+00:00","policies":["returns","whole-returns"],"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":6},"per_run":true}}}
39	2026-12-25 09:13:50.257798+00	decision	shop	rolled-back	whole_return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xcce26869c101390a76768393c176698ffd9b4a1065f98b335d229cb32a943386	{"format":1,"at":"2026-12-25T09:13:50.257798+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"rolled-back","workflow":"whole_return","decision":"allowed","committed":false,"data":{"decision":{"id":"d-1a2ac7a5db17b5c1209fb04","subject":"commit","at":"2026-12-25T09:13:50.257798+00:00","decision":"allowed","kept":true,"committed":false,"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":6},"started_at":"2026-12-25T09:13:50.206044+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["6","paid","900.00","{}",null],["6","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","8"],["lamp","9"]]]}}
40	2026-12-25 09:13:50.269313+00	call	shop	rolled-back	whole_return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x771492ab8f8ef308fbb8699f0d53177b310b85d285dc65597f8d4284fd0a7420	{"format":1,"at":"2026-12-25T09:13:50.269313+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"rolled-back","workflow":"whole_return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":6},"started_at":"2026-12-25T09:13:50.206044+00:00","ended_at":"2026-12-25T09:13:50.269313+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
41	2026-12-25 09:13:50.28334+00	end	shop	rolled-back	whole_return	\N	\N	{is-refunded}	completed	fail	t	{missing}	{whole-returns/is-refunded}	api	\N	\N	f	2026-12-25 09:13:50.196558+00	\N	1	f	2	\\xead73349dcc85e210c75530b1bf7ae47bc80bfec120e679d5099315db233f8ca	{"format":1,"at":"2026-12-25T09:13:50.283340+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"rolled-back","workflow":"whole_return","ending":"completed","verdict":"fail","silent":true,"origin":"api","started_at":"2026-12-25T09:13:50.196558+00:00","rehearse":false,"records":2,"calls":1,"last_call_failed":false,"rules":["is-refunded"],"kinds":["missing"],"broken":["whole-returns/is-refunded"],"data":{"run":{"id":"rolled-back","agent":"shop","workflow":"whole_return","origin":"api","started_at":"2026-12-25T09:13:50.196558+00:00","policies":["returns","whole-returns"],"policy_digest":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","params":{"order_id":6},"per_run":true},"end":{"at":"2026-12-25T09:13:50.283340+00:00","committed":false,"findings":[{"kind":"missing","policy":"whole-returns","rule":"is-refunded","message":"Expected 1 inserted record in refunds, but found none.","table":"refunds","key":null,"column":null,"expected":1,"actual":0,"tool":null,"irreversible":false}]}}}
42	2026-12-25 09:13:50.289468+00	open	shop	late-param	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x77249bb13a83a5fca1bb8586334726e95263da5ba337eddc2c1031baddacf338	{"format":1,"at":"2026-12-25T09:13:50.289468+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"late-param","workflow":"return","data":{"run":{"id":"late-param","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.289468+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29"}}}
43	2026-12-25 09:13:50.326328+00	decision	shop	late-param	return	\N	error	{order-is-returned}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x169a7cbd2fd8c7e0ca5863c532c2974ccf289f0392b043969fa83f98fec8c61d	{"format":1,"at":"2026-12-25T09:13:50.326328+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"late-param","workflow":"return","decision":"error","committed":false,"rules":["order-is-returned"],"data":{"decision":{"id":"d-1a2ac7a5df6f533be9addd2","subject":"commit","at":"2026-12-25T09:13:50.326328+00:00","decision":"error","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ? where id = ?"],"errors":[{"message":"Rule order-is-returned of policy returns cannot be judged: the run has no value for the param order_id.","policy":"returns","rule":"order-is-returned","sqlstate":null,"detail":null}]}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0]],"rows":[[0,["7","paid","900.00","{}",null],["7","returned","900.00","{}",null]]]}}
44	2026-12-25 09:13:50.330527+00	params	shop	late-param	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xc5bbe421ccacf0ca467d1dd393d4ad5166b3822a9204b626cf750c336f43fcc3	{"format":1,"at":"2026-12-25T09:13:50.330527+00:00","kind":"params","sidecar":"06ea26ab251d744e","agent":"shop","run":"late-param","workflow":"return","data":{"params":{"order_id":7}}}
45	2026-12-25 09:13:50.343659+00	end	shop	late-param	return	\N	\N	{order-is-returned}	truncated	fail	f	{missing}	{returns/order-is-returned}	api	\N	\N	f	2026-12-25 09:13:50.289468+00	\N	0	f	0	\\x2ca4e7f7622d474b7a978dcbb771a9353149a2383061c09ade4f1a1b555c0de9	{"format":1,"at":"2026-12-25T09:13:50.343659+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"late-param","workflow":"return","ending":"truncated","verdict":"fail","silent":false,"origin":"api","started_at":"2026-12-25T09:13:50.289468+00:00","rehearse":false,"records":0,"calls":0,"last_call_failed":false,"rules":["order-is-returned"],"kinds":["missing"],"broken":["returns/order-is-returned"],"data":{"run":{"id":"late-param","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.289468+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":7}},"end":{"at":"2026-12-25T09:13:50.343659+00:00","committed":true,"findings":[{"kind":"missing","policy":"returns","rule":"order-is-returned","message":"Mark the order as returned. Expected 1 updated record in orders where `new.id = :order_id`, with status=\\"returned\\", but found none.","table":"orders","key":null,"column":null,"expected":1,"actual":0,"tool":null,"irreversible":false}]}}}
46	2026-12-25 09:13:50.349447+00	open	shop	own-expect	contact	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x2d6dafb51e9e00a4b0fca56c2e041ff927ab95eb64e24d9c9c23d41bbef2a20b	{"format":1,"at":"2026-12-25T09:13:50.349447+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"own-expect","workflow":"contact","data":{"run":{"id":"own-expect","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.349447+00:00","policies":["contacts","request"],"policy_digest":"38d0967571659a5ac9462680ad91134ff746cea1c9c1b18a9962055bf113f261","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"email":"redacted:90ceb8467fb9be65d23c8003ad7c11b1"},"request":{"expect":[{"table":"orders","op":"delete","key":{"id":8}}]}}}}
47	2026-12-25 09:13:50.567129+00	approval	shop	pending	return	ap-3dea40f221cb864a	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x18e544bf3ad4465720155a4eff23bce568bb2b4a1d658693c86f7a95f9db152d	{"format":1,"at":"2026-12-25T09:13:50.567129+00:00","kind":"approval","ref":"ap-3dea40f221cb864a","run":"pending","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-3dea40f221cb864a","agent":"shop","fingerprint":"redacted:c48c3fc8683122e68ec2bfe4c8e323fc","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=4) with order_id=11, amount=600.00 needs approval.","run":"pending","workflow":"return","state":"pending","requested_at":"2026-12-25T09:13:50.565822+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:50.565823+00:00","decided_at":null,"decided_by":null,"reason":null,"used_by":null},"attempt":{"decision":{"id":"d-1a2ac7a5edcd0a4264aef26","subject":"commit","at":"2026-12-25T09:13:50.556895+00:00","decision":"held","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"c006c71465c9c3baa53e8c5145159172438f5fed1edaef4458cc6851cf497dd6","summary":"The insert of refunds (id=4) with order_id=11, amount=600.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.536787+00:00"}},"run":{"id":"pending","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.499282+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":11}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["4","11","600.00"]]]}}}
48	2026-12-25 09:13:50.665827+00	approval	shop	approved	return	ap-eec2351ea38de97a	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x5a9de28c8d3767e537aebc6f6232b8b7c6bd0c6ada7122306d5c6d10bbb9596d	{"format":1,"at":"2026-12-25T09:13:50.665827+00:00","kind":"approval","ref":"ap-eec2351ea38de97a","run":"approved","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-eec2351ea38de97a","agent":"shop","fingerprint":"redacted:5fc23cf9594639d597fa2b0749a2dfcd","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=5) with order_id=12, amount=600.00 needs approval.","run":"approved","workflow":"return","state":"pending","requested_at":"2026-12-25T09:13:50.665471+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:50.665472+00:00","decided_at":null,"decided_by":null,"reason":null,"used_by":null},"attempt":{"decision":{"id":"d-1a2ac7a5f3e55949160ef8e","subject":"commit","at":"2026-12-25T09:13:50.654357+00:00","decision":"held","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"127512ec7f584a72bf8a6b676ef89e75514df2f540ab6ffbdef8201260d9d4e3","summary":"The insert of refunds (id=5) with order_id=12, amount=600.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.627549+00:00"}},"run":{"id":"approved","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.587166+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":12}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["5","12","600.00"]]]}}}
72	2026-12-25 09:13:51.538008+00	approval	shop	denied	return	ap-e45828b86ec7eacf	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xe78a34615754fc71235ac736c0730241ba86d641cc30332379651d1fe841af99	{"format":1,"at":"2026-12-25T09:13:51.538008+00:00","kind":"approval","ref":"ap-e45828b86ec7eacf","run":"denied","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-e45828b86ec7eacf","agent":"shop","fingerprint":"redacted:af317b01a3d15f817accbd88e1f49d30","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=6) with order_id=13, amount=600.00 needs approval.","run":"denied","workflow":"return","state":"pending","requested_at":"2026-12-25T09:13:51.537579+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:51.53758+00:00","decided_at":null,"decided_by":null,"reason":null,"used_by":null},"attempt":{"decision":{"id":"d-1a2ac7a62a5d5a452d74762","subject":"commit","at":"2026-12-25T09:13:51.525664+00:00","decision":"held","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"7d06f4501b12fcb3c2eed7a9cfd456fe14fe87191cbaca4e0a98b5bf4e8bd0ec","summary":"The insert of refunds (id=6) with order_id=13, amount=600.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:51.500373+00:00"}},"run":{"id":"denied","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:51.451378+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":13}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["6","13","600.00"]]]}}}
80	2026-12-25 09:13:52.551706+00	approval	shop	used	return	ap-9c84d6ba93252dd7	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x66c4c5196b744b17117c79ecfb169d07f4c9bd0e23dd6deb1c860a1f384bf447	{"format":1,"at":"2026-12-25T09:13:52.551706+00:00","kind":"approval","ref":"ap-9c84d6ba93252dd7","run":"used","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-9c84d6ba93252dd7","agent":"shop","fingerprint":"redacted:62ade0d9cbf67681eaac7d82c13f23ac","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval.","run":"used","workflow":"return","state":"pending","requested_at":"2026-12-25T09:13:52.551334+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:52.551335+00:00","decided_at":null,"decided_by":null,"reason":null,"used_by":null},"attempt":{"decision":{"id":"d-1a2ac7a669b44d19d97e889","subject":"commit","at":"2026-12-25T09:13:52.539885+00:00","decision":"held","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"a1ae0855a3c354edb65dcfafcee6caf5063b90e8874650963c443ac0b8eab187","summary":"The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:52.510239+00:00"}},"run":{"id":"used","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:52.455393+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":14}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["7","14","600.00"]]]}}}
49	2026-12-25 09:13:50.391782+00	decision	shop	own-expect	contact	\N	would_block	{closed-world,no-deletes}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x8b9ab833162110830c38e9ffbe11fbdde568a2605e89152ead4ab14e99793f02	{"format":1,"at":"2026-12-25T09:13:50.391782+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"own-expect","workflow":"contact","decision":"would_block","committed":true,"rules":["closed-world","no-deletes"],"data":{"decision":{"id":"d-1a2ac7a5e37f21855954dee","subject":"commit","at":"2026-12-25T09:13:50.391782+00:00","decision":"would_block","kept":true,"committed":true,"policy_digest":"38d0967571659a5ac9462680ad91134ff746cea1c9c1b18a9962055bf113f261","statements":["delete from orders where id = ?"],"findings":[{"kind":"wrong","policy":"contacts","rule":"no-deletes","message":"The delete of orders (id=8) is forbidden.","table":"orders","key":{"id":8},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false},{"kind":"extra","policy":"contacts","rule":"closed-world","message":"The delete of orders (id=8) is neither expected nor allowed.","table":"orders","key":{"id":8},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false}]}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0]],"rows":[[0,["8","paid","900.00","{}",null],null]]}}
50	2026-12-25 09:13:50.396861+00	end	shop	own-expect	contact	\N	\N	{closed-world,no-deletes}	completed	fail	t	{extra,wrong}	{contacts/closed-world,contacts/no-deletes}	api	\N	\N	f	2026-12-25 09:13:50.349447+00	\N	0	f	1	\\x176a6da9150127e541e7c0dd4e04e4ab2f4e250a4cfce02109044465e73bc222	{"format":1,"at":"2026-12-25T09:13:50.396861+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"own-expect","workflow":"contact","ending":"completed","verdict":"fail","silent":true,"origin":"api","started_at":"2026-12-25T09:13:50.349447+00:00","rehearse":false,"records":1,"calls":0,"last_call_failed":false,"rules":["closed-world","no-deletes"],"kinds":["extra","wrong"],"broken":["contacts/closed-world","contacts/no-deletes"],"data":{"run":{"id":"own-expect","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.349447+00:00","policies":["contacts","request"],"policy_digest":"38d0967571659a5ac9462680ad91134ff746cea1c9c1b18a9962055bf113f261","params":{"email":"redacted:90ceb8467fb9be65d23c8003ad7c11b1"},"request":{"expect":[{"table":"orders","op":"delete","key":{"id":8}}]}},"end":{"at":"2026-12-25T09:13:50.396861+00:00","committed":true,"findings":[{"kind":"wrong","policy":"contacts","rule":"no-deletes","message":"The delete of orders (id=8) is forbidden.","table":"orders","key":{"id":8},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false},{"kind":"extra","policy":"contacts","rule":"closed-world","message":"The delete of orders (id=8) is neither expected nor allowed.","table":"orders","key":{"id":8},"column":null,"expected":null,"actual":null,"tool":null,"irreversible":false}]}}}
51	2026-12-25 09:13:50.402745+00	open	shop	redacted	contact	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x904740f544ceec8424715e153e293dbee34fbdfe3d5ae1c0afc9f72639fa8ee2	{"format":1,"at":"2026-12-25T09:13:50.402745+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"redacted","workflow":"contact","data":{"run":{"id":"redacted","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.402745+00:00","policies":["contacts"],"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"email":"redacted:1cea0b102eec859fe4572a2c337d0248"}}}}
52	2026-12-25 09:13:50.434893+00	decision	shop	redacted	contact	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x8aeb48c4cd4d305cd84a1925b9db9f2cab3cc332b411924d62598665a2956ed1	{"format":1,"at":"2026-12-25T09:13:50.434893+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"redacted","workflow":"contact","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5e624fa52161fd9a","subject":"commit","at":"2026-12-25T09:13:50.434893+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","statements":["update customers set email = ? where id = ?"],"call":{"id":"c-1","seq":1,"tool":"set_address","arguments":{"email":"redacted:1cea0b102eec859fe4572a2c337d0248"},"started_at":"2026-12-25T09:13:50.406873+00:00"}}, "tables":[["public","customers",[["id","integer","int4",0],["email","text","text",0]],["id"],0]],"rows":[[0,["1",null],["1","redacted:1cea0b102eec859fe4572a2c337d0248"]]]}}
53	2026-12-25 09:13:50.440033+00	call	shop	redacted	contact	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xc4673d31d8e9c08a262866e40e01bb35eb6b6b282b556f6d963e875c1a6b9cec	{"format":1,"at":"2026-12-25T09:13:50.440033+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"redacted","workflow":"contact","data":{"call":{"id":"c-1","seq":1,"tool":"set_address","arguments":{"email":"redacted:1cea0b102eec859fe4572a2c337d0248"},"started_at":"2026-12-25T09:13:50.406873+00:00","ended_at":"2026-12-25T09:13:50.440033+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
54	2026-12-25 09:13:50.44736+00	end	shop	redacted	contact	\N	\N	\N	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:50.402745+00	\N	1	f	1	\\xb53d0b00612eab4c549e77eb565e2c22ce332338e350cd91dba5a217f0dbab71	{"format":1,"at":"2026-12-25T09:13:50.447360+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"redacted","workflow":"contact","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:50.402745+00:00","rehearse":false,"records":1,"calls":1,"last_call_failed":false,"data":{"run":{"id":"redacted","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.402745+00:00","policies":["contacts"],"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","params":{"email":"redacted:1cea0b102eec859fe4572a2c337d0248"}},"end":{"at":"2026-12-25T09:13:50.447360+00:00","committed":true}}}
55	2026-12-25 09:13:50.452348+00	open	shop	probed	contact	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x432db1bc1aea6b9a1d6e1f50f74dc010914b6e4d7402d6f385ba6b810c611cb1	{"format":1,"at":"2026-12-25T09:13:50.452348+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"probed","workflow":"contact","data":{"run":{"id":"probed","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.452348+00:00","policies":["contacts"],"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29"}}}
56	2026-12-25 09:13:50.461599+00	decision	shop	probed	contact	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x822d919af527f476cce5fe679562b83d887c2fd48f496058881b530b3c09148f	{"format":1,"at":"2026-12-25T09:13:50.461599+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"probed","workflow":"contact","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5e7dc9dc18b2670c","subject":"probe","at":"2026-12-25T09:13:50.461599+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","statements":[],"call":{"id":"c-1","seq":1,"tool":"set_lead","arguments":{"id":1,"stage":"lost"},"started_at":"2026-12-25T09:13:50.456660+00:00"}}, "tables":[["public","leads",[["id","integer","int4",0],["stage","text","text",0]],["id"],1]],"rows":[[0,null,["1","lost"]]]}}
57	2026-12-25 09:13:50.462026+00	call	shop	probed	contact	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x6455812dee9cb23abe49e313da52b0a92513169f2382f59403a9825345f5b65f	{"format":1,"at":"2026-12-25T09:13:50.462026+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"probed","workflow":"contact","data":{"call":{"id":"c-1","seq":1,"tool":"set_lead","arguments":{"id":1,"stage":"lost"},"started_at":"2026-12-25T09:13:50.456660+00:00","ended_at":"2026-12-25T09:13:50.462026+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
58	2026-12-25 09:13:50.464541+00	end	shop	probed	contact	\N	\N	{only-wins}	completed	fail	t	{wrong}	{contacts/only-wins}	api	\N	\N	f	2026-12-25 09:13:50.452348+00	\N	1	f	1	\\xa1ac3394ff3499268be2b7fa9ab0509bc852fff5036f32f3da63a43a05227a0a	{"format":1,"at":"2026-12-25T09:13:50.464541+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"probed","workflow":"contact","ending":"completed","verdict":"fail","silent":true,"origin":"api","started_at":"2026-12-25T09:13:50.452348+00:00","rehearse":false,"records":1,"calls":1,"last_call_failed":false,"rules":["only-wins"],"kinds":["wrong"],"broken":["contacts/only-wins"],"data":{"run":{"id":"probed","agent":"shop","workflow":"contact","origin":"api","started_at":"2026-12-25T09:13:50.452348+00:00","policies":["contacts"],"policy_digest":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a"},"end":{"at":"2026-12-25T09:13:50.464541+00:00","committed":true,"findings":[{"kind":"wrong","policy":"contacts","rule":"only-wins","message":"In leads (id=1), stage is \\"lost\\" but should be \\"won\\".","table":"leads","key":{"id":1},"column":"stage","expected":"won","actual":"lost","tool":null,"irreversible":true}]}}}
59	2026-12-25 09:13:50.49383+00	decision	shop	r-1a2ac7a5e9d77f69a66f647	unattributed	\N	allowed	\N	completed	unchecked	f	\N	\N	transaction	\N	\N	f	2026-12-25 09:13:50.493757+00	\N	0	f	1	\\x9e9594350a801d661719373bedd27dfae6ba49ef6bd3f27768c2ee9d1b71e343	{"format":1,"at":"2026-12-25T09:13:50.493830+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"r-1a2ac7a5e9d77f69a66f647","workflow":"unattributed","decision":"allowed","committed":true,"ending":"completed","verdict":"unchecked","silent":false,"origin":"transaction","started_at":"2026-12-25T09:13:50.493757+00:00","rehearse":false,"records":1,"calls":0,"last_call_failed":false,"data":{"decision":{"id":"d-1a2ac7a5e9df221d1dba480","subject":"commit","at":"2026-12-25T09:13:50.493830+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855","statements":["update orders set updated_at = ? where id = ?"]},"run":{"id":"r-1a2ac7a5e9d77f69a66f647","agent":"shop","workflow":"unattributed","origin":"transaction","started_at":"2026-12-25T09:13:50.493757+00:00","policies":[],"policy_digest":"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},"end":{"at":"2026-12-25T09:13:50.493937+00:00","committed":true}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0]],"rows":[[0,["9","paid","900.00","{}",null],["9","paid","900.00","{}","2026-01-02 03:04:05+00"]]]}}
60	2026-12-25 09:13:50.499282+00	open	shop	pending	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xb707148fbb7783e4719dd2bf6da90b54ed90630c916d1e4940625f01353a6878	{"format":1,"at":"2026-12-25T09:13:50.499282+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","data":{"run":{"id":"pending","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.499282+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":11}}}}
61	2026-12-25 09:13:50.528832+00	decision	shop	pending	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x95e1cbfac35469f6be86597f55d817922f8a82f6b532356b3adbfc7b9ab2dda5	{"format":1,"at":"2026-12-25T09:13:50.528832+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5ec0c7aca0e9ce01","subject":"commit","at":"2026-12-25T09:13:50.528832+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":11},"started_at":"2026-12-25T09:13:50.504541+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["11","paid","900.00","{}",null],["11","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","8"],["lamp","9"]]]}}
62	2026-12-25 09:13:50.534482+00	call	shop	pending	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xdd326be390ac07ba1216da3533e351b63bde0185e6444d668a6c0b595919d3d9	{"format":1,"at":"2026-12-25T09:13:50.534482+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":11},"started_at":"2026-12-25T09:13:50.504541+00:00","ended_at":"2026-12-25T09:13:50.534482+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
63	2026-12-25 09:13:50.556895+00	decision	shop	pending	return	\N	held	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xb46a41b92a32eb9a17534f8a2b7bda5d1e742969c2a6f46557f5cf7a458ff871	{"format":1,"at":"2026-12-25T09:13:50.556895+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","decision":"held","committed":false,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a5edcd0a4264aef26","subject":"commit","at":"2026-12-25T09:13:50.556895+00:00","decision":"held","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"c006c71465c9c3baa53e8c5145159172438f5fed1edaef4458cc6851cf497dd6","summary":"The insert of refunds (id=4) with order_id=11, amount=600.00 needs approval."}],"approvals":[{"id":"ap-3dea40f221cb864a","policy":"returns","rule":"large-refund","state":"pending","reason":null}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.536787+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["4","11","600.00"]]]}}
64	2026-12-25 09:13:50.572955+00	call	shop	pending	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x785c403ba93d895cf08e616d730136628fb276e16bf201db27c4020c14cfc7d4	{"format":1,"at":"2026-12-25T09:13:50.572955+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.536787+00:00","ended_at":"2026-12-25T09:13:50.572955+00:00","is_error":true,"outcome":"held","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule large-refund of policy returns: held for approval ap-3dea40f221cb864a. A retry with exactly the same arguments can succeed once a person has approved it.","sqlstates":["23514"]}}}
65	2026-12-25 09:13:50.581925+00	end	shop	pending	return	\N	\N	{large-refund}	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:50.499282+00	\N	2	t	2	\\x4cf719ef21fd7bed2442d428c3e0c7b3581dc59e901bd1808ffd7e0c49a2f6a0	{"format":1,"at":"2026-12-25T09:13:50.581925+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"pending","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:50.499282+00:00","rehearse":false,"records":2,"calls":2,"last_call_failed":true,"rules":["large-refund"],"data":{"run":{"id":"pending","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.499282+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":11}},"end":{"at":"2026-12-25T09:13:50.581925+00:00","committed":true}}}
66	2026-12-25 09:13:50.587166+00	open	shop	approved	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xe2f11623fa00388e4f5e8a4f28c10ae585febb1791a2ec27c729f725d929649b	{"format":1,"at":"2026-12-25T09:13:50.587166+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","data":{"run":{"id":"approved","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.587166+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":12}}}}
67	2026-12-25 09:13:50.617416+00	decision	shop	approved	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x75e5ca1dd558157dff264ee8ff211860051fd85e4d8ce455ffd8b9a3d95f7c1c	{"format":1,"at":"2026-12-25T09:13:50.617416+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a5f19ff0dd76d3b95","subject":"commit","at":"2026-12-25T09:13:50.617416+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":12},"started_at":"2026-12-25T09:13:50.591660+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["12","paid","900.00","{}",null],["12","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","9"],["lamp","10"]]]}}
68	2026-12-25 09:13:50.624573+00	call	shop	approved	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x6f59a4dfcffddb7afce4b39f80563bed66f6008525fde21d3ec64f1067671b84	{"format":1,"at":"2026-12-25T09:13:50.624573+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":12},"started_at":"2026-12-25T09:13:50.591660+00:00","ended_at":"2026-12-25T09:13:50.624573+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
69	2026-12-25 09:13:50.654357+00	decision	shop	approved	return	\N	held	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x4d7337487b7eb5dacf06ee351f8681f065b0ed8820939f413a661e295165740a	{"format":1,"at":"2026-12-25T09:13:50.654357+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","decision":"held","committed":false,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a5f3e55949160ef8e","subject":"commit","at":"2026-12-25T09:13:50.654357+00:00","decision":"held","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"127512ec7f584a72bf8a6b676ef89e75514df2f540ab6ffbdef8201260d9d4e3","summary":"The insert of refunds (id=5) with order_id=12, amount=600.00 needs approval."}],"approvals":[{"id":"ap-eec2351ea38de97a","policy":"returns","rule":"large-refund","state":"pending","reason":null}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.627549+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["5","12","600.00"]]]}}
70	2026-12-25 09:13:50.671284+00	call	shop	approved	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x8fc70e88871db04178413ada17789948f9d15e03b768504126fa6afe2c9e1d43	{"format":1,"at":"2026-12-25T09:13:50.671284+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:50.627549+00:00","ended_at":"2026-12-25T09:13:50.671284+00:00","is_error":true,"outcome":"held","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule large-refund of policy returns: held for approval ap-eec2351ea38de97a. A retry with exactly the same arguments can succeed once a person has approved it.","sqlstates":["23514"]}}}
71	2026-12-25 09:13:51.216524+00	approval	shop	approved	return	ap-eec2351ea38de97a	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x0f8e5bdaf5eb5521d3ec008cd6e8c93e9101639716eab932f117a2b5455c2eb1	{"format":1,"at":"2026-12-25T09:13:51.216524+00:00","kind":"approval","ref":"ap-eec2351ea38de97a","run":"approved","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-eec2351ea38de97a","agent":"shop","fingerprint":"redacted:5fc23cf9594639d597fa2b0749a2dfcd","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=5) with order_id=12, amount=600.00 needs approval.","run":"approved","workflow":"return","state":"approved","requested_at":"2026-12-25T09:13:50.665471+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:51.215278+00:00","decided_at":"2026-12-25T09:13:51.215286+00:00","decided_by":"ops","reason":"Ok","used_by":null}}}
73	2026-12-25 09:13:51.445342+00	end	shop	approved	return	\N	\N	{large-refund}	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:50.587166+00	\N	2	t	2	\\x62bd37d5f9628bc396a5d569005d2867ad815e0a852c081937387dd9bc48d774	{"format":1,"at":"2026-12-25T09:13:51.445342+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"approved","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:50.587166+00:00","rehearse":false,"records":2,"calls":2,"last_call_failed":true,"rules":["large-refund"],"data":{"run":{"id":"approved","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:50.587166+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":12}},"end":{"at":"2026-12-25T09:13:51.445342+00:00","committed":true}}}
74	2026-12-25 09:13:51.451378+00	open	shop	denied	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x0d10490d3daa1f4ed9a3f2da5a1d3577627ca8ea424789080d5ffdd954b5dcfa	{"format":1,"at":"2026-12-25T09:13:51.451378+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","data":{"run":{"id":"denied","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:51.451378+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":13}}}}
75	2026-12-25 09:13:51.486819+00	decision	shop	denied	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x60d6f7d3ef14e46d86873c999a8c702bf24e4648a1515b79aa3019ff4f401c13	{"format":1,"at":"2026-12-25T09:13:51.486819+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a627e907cbc9f1630","subject":"commit","at":"2026-12-25T09:13:51.486819+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":13},"started_at":"2026-12-25T09:13:51.455905+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["13","paid","900.00","{}",null],["13","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","10"],["lamp","11"]]]}}
76	2026-12-25 09:13:51.494847+00	call	shop	denied	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x23ee081c727dc05968e704b2d069297bb7671b9ea7f1c82337de77b9a0b489cd	{"format":1,"at":"2026-12-25T09:13:51.494847+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":13},"started_at":"2026-12-25T09:13:51.455905+00:00","ended_at":"2026-12-25T09:13:51.494847+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
77	2026-12-25 09:13:51.525664+00	decision	shop	denied	return	\N	held	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x87372cc0deca37bad34eb54093c3d9869cb7628403e760419327eb1394cb19a7	{"format":1,"at":"2026-12-25T09:13:51.525664+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","decision":"held","committed":false,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a62a5d5a452d74762","subject":"commit","at":"2026-12-25T09:13:51.525664+00:00","decision":"held","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"7d06f4501b12fcb3c2eed7a9cfd456fe14fe87191cbaca4e0a98b5bf4e8bd0ec","summary":"The insert of refunds (id=6) with order_id=13, amount=600.00 needs approval."}],"approvals":[{"id":"ap-e45828b86ec7eacf","policy":"returns","rule":"large-refund","state":"pending","reason":null}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:51.500373+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["6","13","600.00"]]]}}
78	2026-12-25 09:13:51.545397+00	call	shop	denied	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xb5d0cc4e801134fa0ca588e852c94e8ccb28fe57cfa2e0a5d1246e5c03dadf40	{"format":1,"at":"2026-12-25T09:13:51.545397+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:51.500373+00:00","ended_at":"2026-12-25T09:13:51.545397+00:00","is_error":true,"outcome":"held","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule large-refund of policy returns: held for approval ap-e45828b86ec7eacf. A retry with exactly the same arguments can succeed once a person has approved it.","sqlstates":["23514"]}}}
79	2026-12-25 09:13:52.214541+00	approval	shop	denied	return	ap-e45828b86ec7eacf	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x293cf21f6e82ae12f2acd3beba531e2dffed9d667deed1f1ed73eb7243d52707	{"format":1,"at":"2026-12-25T09:13:52.214541+00:00","kind":"approval","ref":"ap-e45828b86ec7eacf","run":"denied","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-e45828b86ec7eacf","agent":"shop","fingerprint":"redacted:af317b01a3d15f817accbd88e1f49d30","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=6) with order_id=13, amount=600.00 needs approval.","run":"denied","workflow":"return","state":"denied","requested_at":"2026-12-25T09:13:51.537579+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:52.213339+00:00","decided_at":"2026-12-25T09:13:52.213347+00:00","decided_by":"ops","reason":"Ok","used_by":null}}}
81	2026-12-25 09:13:52.448324+00	end	shop	denied	return	\N	\N	{large-refund}	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:51.451378+00	\N	2	t	2	\\x082b8a1b0bc9ea49f266dfb08e9150612853e396354f29b6e269401345eb54fc	{"format":1,"at":"2026-12-25T09:13:52.448324+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"denied","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:51.451378+00:00","rehearse":false,"records":2,"calls":2,"last_call_failed":true,"rules":["large-refund"],"data":{"run":{"id":"denied","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:51.451378+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":13}},"end":{"at":"2026-12-25T09:13:52.448324+00:00","committed":true}}}
82	2026-12-25 09:13:52.455393+00	open	shop	used	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x8bd7af4da88158952669e03a9c0b6bbdda2396e343334c0e33c5725676708023	{"format":1,"at":"2026-12-25T09:13:52.455393+00:00","kind":"open","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","data":{"run":{"id":"used","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:52.455393+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":14}}}}
83	2026-12-25 09:13:52.499822+00	decision	shop	used	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x9b003221737b51151f5f8a2e2e43dbc3f95b9b0e6342a7587e4cfe5dc79cc443	{"format":1,"at":"2026-12-25T09:13:52.499822+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a6673f8026c24f905","subject":"commit","at":"2026-12-25T09:13:52.499822+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":14},"started_at":"2026-12-25T09:13:52.465840+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["14","paid","900.00","{}",null],["14","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","11"],["lamp","12"]]]}}
84	2026-12-25 09:13:52.505586+00	call	shop	used	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x36e5e59fc1d1f9a4a6ce76f5ab93806ca147c1899429bc5b989ccc952c4af40e	{"format":1,"at":"2026-12-25T09:13:52.505586+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":14},"started_at":"2026-12-25T09:13:52.465840+00:00","ended_at":"2026-12-25T09:13:52.505586+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
85	2026-12-25 09:13:52.539885+00	decision	shop	used	return	\N	held	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xa0dfc0e859cbded7292374729b20fadb6dcf8a019a4ed7ae776abcad837639f0	{"format":1,"at":"2026-12-25T09:13:52.539885+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","decision":"held","committed":false,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a669b44d19d97e889","subject":"commit","at":"2026-12-25T09:13:52.539885+00:00","decision":"held","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"a1ae0855a3c354edb65dcfafcee6caf5063b90e8874650963c443ac0b8eab187","summary":"The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval."}],"approvals":[{"id":"ap-9c84d6ba93252dd7","policy":"returns","rule":"large-refund","state":"pending","reason":null}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:52.510239+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["7","14","600.00"]]]}}
86	2026-12-25 09:13:52.55854+00	call	shop	used	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x21f8e84b65adcb1fa101f3fe522a3a40068c678c9f5e793bcd02efddcb75725e	{"format":1,"at":"2026-12-25T09:13:52.558540+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:52.510239+00:00","ended_at":"2026-12-25T09:13:52.558540+00:00","is_error":true,"outcome":"held","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule large-refund of policy returns: held for approval ap-9c84d6ba93252dd7. A retry with exactly the same arguments can succeed once a person has approved it.","sqlstates":["23514"]}}}
87	2026-12-25 09:13:53.09025+00	approval	shop	used	return	ap-9c84d6ba93252dd7	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xd3e2541d0b461c8650bb72c68a242fcfb343909ae272b48bdb477d1e8647ffe2	{"format":1,"at":"2026-12-25T09:13:53.09025+00:00","kind":"approval","ref":"ap-9c84d6ba93252dd7","run":"used","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-9c84d6ba93252dd7","agent":"shop","fingerprint":"redacted:62ade0d9cbf67681eaac7d82c13f23ac","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval.","run":"used","workflow":"return","state":"approved","requested_at":"2026-12-25T09:13:52.551334+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:53.089+00:00","decided_at":"2026-12-25T09:13:53.089008+00:00","decided_by":"ops","reason":"Ok","used_by":null}}}
89	2026-12-25 09:13:53.300893+00	decision	shop	used	return	\N	allowed	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xd1b8b8c1f7a7c486c4583244bb017e5bff6a6e7c75e2de04d129547cc21c8661	{"format":1,"at":"2026-12-25T09:13:53.300893+00:00","kind":"decision","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","decision":"allowed","committed":true,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a6994bb200d6b19ea","subject":"commit","at":"2026-12-25T09:13:53.300893+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"a1ae0855a3c354edb65dcfafcee6caf5063b90e8874650963c443ac0b8eab187","summary":"The insert of refunds (id=8) with order_id=14, amount=600.00 needs approval."}],"approvals":[{"id":"ap-9c84d6ba93252dd7","policy":"returns","rule":"large-refund","state":"used","reason":"Ok"}],"call":{"id":"c-3","seq":3,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:53.271133+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["8","14","600.00"]]]}}
90	2026-12-25 09:13:53.314061+00	call	shop	used	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xf6b73c5ed3b54ffe90b66e0ec41ab4421b9ad9fae1edccd034133f954b2d5e71	{"format":1,"at":"2026-12-25T09:13:53.314061+00:00","kind":"call","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","data":{"call":{"id":"c-3","seq":3,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:53.271133+00:00","ended_at":"2026-12-25T09:13:53.314061+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
91	2026-12-25 09:13:53.322156+00	end	shop	used	return	\N	\N	{large-refund}	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:52.455393+00	\N	3	f	3	\\xcb48314a662efb711b61f97f1c5273366df19aec7d1e2cfbdd91a08dfc44a49d	{"format":1,"at":"2026-12-25T09:13:53.322156+00:00","kind":"end","sidecar":"06ea26ab251d744e","agent":"shop","run":"used","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:52.455393+00:00","rehearse":false,"records":3,"calls":3,"last_call_failed":false,"rules":["large-refund"],"data":{"run":{"id":"used","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:52.455393+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":14}},"end":{"at":"2026-12-25T09:13:53.322156+00:00","committed":true}}}
94	2026-12-25 09:13:54.336263+00	checkpoint	shop	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x73c9d116c5c5bbeea38ad58d4bd0667e84439b0ab9479a16682f7435d9e7af16	{"format":1,"at":"2026-12-25T09:13:54.336263+00:00","kind":"checkpoint","sidecar":"06ea26ab251d744e","agent":"shop","data":{"seq":93,"hash":"bbec3945f3146f445beb64141c11c80cb230a21f30e1f32e6eb080d6b857737e","signature":"36ebda9365fbb22a2a125ff0fb826e85ee3171af82afa5837c48bb1d2a41abc25b2fd0905eee6174d8f92297d6fc53e3515c57c4888f31628854a79f24f6530a","public_key":"7c73aba295c94d0df37e8b86a88b4a4def3cb8d2ab0c314e4cb0fd5dfa825c45"}}
88	2026-12-25 09:13:53.308305+00	approval	shop	used	return	ap-9c84d6ba93252dd7	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xa7940b5a2abd0441540adaf130dd1be082b1dea1c9f8c888283e86a4f7a7e936	{"format":1,"at":"2026-12-25T09:13:53.308305+00:00","kind":"approval","ref":"ap-9c84d6ba93252dd7","run":"used","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-9c84d6ba93252dd7","agent":"shop","fingerprint":"redacted:62ade0d9cbf67681eaac7d82c13f23ac","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=7) with order_id=14, amount=600.00 needs approval.","run":"used","workflow":"return","state":"used","requested_at":"2026-12-25T09:13:52.551334+00:00","seconds":3153600000.0,"expires_at":"2126-12-01T09:13:53.089+00:00","decided_at":"2026-12-25T09:13:53.089008+00:00","decided_by":"ops","reason":"Ok","used_by":"used"}}}
92	2026-12-25 09:13:54.093023+00	policies_kept	\N	\N	\N	d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xa10e9064e0d3af21dc7726102158eb29837d64eaa75a2c51b852f84282b3e99f	{"format":1,"at":"2026-12-25T09:13:54.093023+00:00","kind":"policies_kept","ref":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","data":{"policies":[{"name":"returns","mode":"enforce","digest":"0d142be8d5f93c8e735db253ca8f4b586040f64ceba229e977122758c86f53a6","text":"# Between them, these policies use every key of version 1.\\nversion: 1\\nname: returns\\ndescription: A return restocks the item, and may refund up to what was paid.\\nworkflows: [return, whole_return]\\nmode: enforce\\ncommit: per_transaction\\nparams: {order_id: integer}\\nignore: [\\"*.updated_at\\"]\\nunordered: [orders.tags]\\ndefine:\\n  refunded(wanted): (select coalesce(sum(r.amount), 0) from refunds r where r.order_id = wanted)\\nexpect:\\n  - name: order-is-returned\\n    message: Mark the order as returned.\\n    table: orders\\n    op: update\\n    where: new.id = :order_id\\n    values: {status: returned}\\n    columns: [tags]\\n    count: 1\\n  - name: each-return-restocks\\n    for_each: {table: orders, op: update, where: new.status = 'returned'}\\n    table: stock\\n    op: update\\n    key: {sku: lamp}\\n    computed: {quantity: old.quantity + 1}\\n    count: {min: 1, max: 1}\\nallow:\\n  - {name: refund, table: refunds, op: [insert], check: new.amount > 0, count: 2}\\nrequire:\\n  - name: within-the-total\\n    table: refunds\\n    op: insert\\n    lock: new.order_id\\n    check: refunded(new.order_id) <= (select o.total from orders o where o.id = new.order_id)\\n  - name: no-empty-promise\\n    at: end\\n    when: :reply ilike '%refunded%'\\n    for_each: {query: \\"select id from orders where id = :order_id\\"}\\n    check: refunded(each.id) > 0\\n  - {name: no-mass-mail, tool: send_mail, check: \\"arguments->>'to' <> 'everyone'\\"}\\napprove:\\n  - {name: large-refund, table: refunds, where: new.amount > 500}\\ntools: [\\"get_*\\", return_order, refund, send_mail]\\n"},{"name":"whole-returns","mode":"enforce","digest":"6a97c6be45556809a11d6d438e2af1f4c0ebc0844ebc2405d2bb3788f74ad178","text":"version: 1\\nname: whole-returns\\nworkflows: whole_return\\nmode: enforce\\ncommit: per_run\\nallow: [{table: [orders, stock, refunds]}]\\nexpect: [{name: is-refunded, table: refunds, op: insert}]\\n"},{"name":"contacts","mode":"observe","digest":"6c929a9eed120835f921f58ca11c87f34bdfe50191d638a222e2ce357debfa49","text":"version: 1\\nname: contacts\\nworkflows: [contact]\\nmode: observe\\nparams: {email: text}\\nallow:\\n  - {name: own-address, table: customers, computed: {email: \\":email\\"}}\\n  - {name: only-wins, table: \\"lead*\\", values: {stage: won}}\\nrequire:\\n  - {name: no-deletes, table: \\"*\\", op: delete, check: false}\\n"}],"digests":{"contact":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","return":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","whole_return":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","unattributed":"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"}}}
93	2026-12-25 09:13:54.094105+00	prune	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xbbec3945f3146f445beb64141c11c80cb230a21f30e1f32e6eb080d6b857737e	{"format":1,"at":"2026-12-25T09:13:54.094105+00:00","kind":"prune","data":{"seq" : 6, "hash" : "3efa6c0aced755cbf240fa96832b1e403107cc193b3b779998dbbd05221ef5cd", "before" : "2026-12-25T09:13:49.683852+00:00", "login" : "statewatch_ledger"}}
95	2026-12-25 09:13:56.087325+00	policies	shop	\N	\N	d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x23e6eec4a0dd9ca5c11e8533695c70679156a31a94594a80f176a84073984fab	{"format":1,"at":"2026-12-25T09:13:56.087325+00:00","kind":"policies","sidecar":"68bdbe956f8c81ad","agent":"shop","ref":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","data":{"policies":[{"name":"returns","mode":"enforce","digest":"0d142be8d5f93c8e735db253ca8f4b586040f64ceba229e977122758c86f53a6","text":"# Between them, these policies use every key of version 1.\\nversion: 1\\nname: returns\\ndescription: A return restocks the item, and may refund up to what was paid.\\nworkflows: [return, whole_return]\\nmode: enforce\\ncommit: per_transaction\\nparams: {order_id: integer}\\nignore: [\\"*.updated_at\\"]\\nunordered: [orders.tags]\\ndefine:\\n  refunded(wanted): (select coalesce(sum(r.amount), 0) from refunds r where r.order_id = wanted)\\nexpect:\\n  - name: order-is-returned\\n    message: Mark the order as returned.\\n    table: orders\\n    op: update\\n    where: new.id = :order_id\\n    values: {status: returned}\\n    columns: [tags]\\n    count: 1\\n  - name: each-return-restocks\\n    for_each: {table: orders, op: update, where: new.status = 'returned'}\\n    table: stock\\n    op: update\\n    key: {sku: lamp}\\n    computed: {quantity: old.quantity + 1}\\n    count: {min: 1, max: 1}\\nallow:\\n  - {name: refund, table: refunds, op: [insert], check: new.amount > 0, count: 2}\\nrequire:\\n  - name: within-the-total\\n    table: refunds\\n    op: insert\\n    lock: new.order_id\\n    check: refunded(new.order_id) <= (select o.total from orders o where o.id = new.order_id)\\n  - name: no-empty-promise\\n    at: end\\n    when: :reply ilike '%refunded%'\\n    for_each: {query: \\"select id from orders where id = :order_id\\"}\\n    check: refunded(each.id) > 0\\n  - {name: no-mass-mail, tool: send_mail, check: \\"arguments->>'to' <> 'everyone'\\"}\\napprove:\\n  - {name: large-refund, table: refunds, where: new.amount > 500}\\ntools: [\\"get_*\\", return_order, refund, send_mail]\\n"},{"name":"whole-returns","mode":"enforce","digest":"6a97c6be45556809a11d6d438e2af1f4c0ebc0844ebc2405d2bb3788f74ad178","text":"version: 1\\nname: whole-returns\\nworkflows: whole_return\\nmode: enforce\\ncommit: per_run\\nallow: [{table: [orders, stock, refunds]}]\\nexpect: [{name: is-refunded, table: refunds, op: insert}]\\n"},{"name":"contacts","mode":"observe","digest":"6c929a9eed120835f921f58ca11c87f34bdfe50191d638a222e2ce357debfa49","text":"version: 1\\nname: contacts\\nworkflows: [contact]\\nmode: observe\\nparams: {email: text}\\nallow:\\n  - {name: own-address, table: customers, computed: {email: \\":email\\"}}\\n  - {name: only-wins, table: \\"lead*\\", values: {stage: won}}\\nrequire:\\n  - {name: no-deletes, table: \\"*\\", op: delete, check: false}\\n"}],"digests":{"contact":"d4a7e94e3486a89f3f0c1be1515a8f0794cf5b69c32be947a2ba7aa2c9a2dc3a","return":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","whole_return":"b1fd46749520544b399128e1b198e2fb7bff3116c90d15a7dee2dd1b5411d4ec","unattributed":"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"}}}
96	2026-12-25 09:13:56.091099+00	mode	shop	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x70a371594c4caeaa6dcf4aed0c155e1632c0354409bd5e38d6dc6c0466c1d61c	{"format":1,"at":"2026-12-25T09:13:56.091099+00:00","kind":"mode","sidecar":"68bdbe956f8c81ad","agent":"shop","data":{"mode":"enforce"}}
97	2026-12-25 09:13:56.103629+00	open	shop	expired	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x9954cd65d924e2a34e4d79dd4799cad44af24c66efcdc5d30bdcaf2179ad20dd	{"format":1,"at":"2026-12-25T09:13:56.103629+00:00","kind":"open","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","data":{"run":{"id":"expired","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:56.103629+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":15}}}}
98	2026-12-25 09:13:56.235091+00	approval	shop	expired	return	ap-62bdff42098a452b	\N	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xa393fa1897a55650bc79de709627df0c4556de27245e18b6a114e89f7c9dafd5	{"format":1,"at":"2026-12-25T09:13:56.235091+00:00","kind":"approval","ref":"ap-62bdff42098a452b","run":"expired","agent":"shop","rules":["large-refund"],"workflow":"return","data":{"approval":{"id":"ap-62bdff42098a452b","agent":"shop","fingerprint":"redacted:9cff6bcfbd1abbfd6d1d83b26e7a6eee","policy":"returns","rule":"large-refund","summary":"The insert of refunds (id=9) with order_id=15, amount=600.00 needs approval.","run":"expired","workflow":"return","state":"pending","requested_at":"2026-12-25T09:13:56.233319+00:00","seconds":1.0,"expires_at":"2026-12-25T09:13:57.233319+00:00","decided_at":null,"decided_by":null,"reason":null,"used_by":null},"attempt":{"decision":{"id":"d-1a2ac7a74fd0f14af76e206","subject":"commit","at":"2026-12-25T09:13:56.221177+00:00","decision":"held","kept":true,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"0bdb97f1bb4d0148ccdd0896ed92b43ef5d8c0d76510968d00a62bfb91ea510a","summary":"The insert of refunds (id=9) with order_id=15, amount=600.00 needs approval."}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:56.195150+00:00"}},"run":{"id":"expired","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:56.103629+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":15}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["9","15","600.00"]]]}}}
99	2026-12-25 09:13:56.177642+00	decision	shop	expired	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x642f275c1afe0edcca0d4ae189eb5fd71c63f627228fcfd2e8a98b39ffd55404	{"format":1,"at":"2026-12-25T09:13:56.177642+00:00","kind":"decision","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a74d14dc7c0e68094","subject":"commit","at":"2026-12-25T09:13:56.177642+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":15},"started_at":"2026-12-25T09:13:56.119646+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["15","paid","900.00","{}",null],["15","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","12"],["lamp","13"]]]}}
100	2026-12-25 09:13:56.190846+00	call	shop	expired	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x0e3ba141d7abef48a286ac3cd732b9fa33196716ed9b02c147036e7b9c5701a6	{"format":1,"at":"2026-12-25T09:13:56.190846+00:00","kind":"call","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":15},"started_at":"2026-12-25T09:13:56.119646+00:00","ended_at":"2026-12-25T09:13:56.190846+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
101	2026-12-25 09:13:56.221177+00	decision	shop	expired	return	\N	held	{large-refund}	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x316db9b4e269dc1ee3d59d7e1f09def005227d42d1053dd9ce14341c646fa9c5	{"format":1,"at":"2026-12-25T09:13:56.221177+00:00","kind":"decision","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","decision":"held","committed":false,"rules":["large-refund"],"data":{"decision":{"id":"d-1a2ac7a74fd0f14af76e206","subject":"commit","at":"2026-12-25T09:13:56.221177+00:00","decision":"held","kept":false,"committed":false,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["insert into refunds (order_id, amount) values (?, ?)"],"needs":[{"policy":"returns","rule":"large-refund","fingerprint":"0bdb97f1bb4d0148ccdd0896ed92b43ef5d8c0d76510968d00a62bfb91ea510a","summary":"The insert of refunds (id=9) with order_id=15, amount=600.00 needs approval."}],"approvals":[{"id":"ap-62bdff42098a452b","policy":"returns","rule":"large-refund","state":"pending","reason":null}],"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:56.195150+00:00"}}, "tables":[["public","refunds",[["id","integer","int4",1],["order_id","integer","int4",0],["amount","numeric(10,2)","numeric",0]],["id"],0]],"rows":[[0,null,["9","15","600.00"]]]}}
102	2026-12-25 09:13:56.243681+00	call	shop	expired	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x927191261ed8c0047d568efceb82443c97493608c961da3904f9f5d4d7273ac1	{"format":1,"at":"2026-12-25T09:13:56.243681+00:00","kind":"call","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","data":{"call":{"id":"c-2","seq":2,"tool":"refund","arguments":{"amount":600},"started_at":"2026-12-25T09:13:56.195150+00:00","ended_at":"2026-12-25T09:13:56.243681+00:00","is_error":true,"outcome":"held","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":"This call failed: statewatch refused its database transaction. This was not saved: insert of 1 row in refunds. Rule large-refund of policy returns: held for approval ap-62bdff42098a452b. A retry with exactly the same arguments can succeed once a person has approved it.","sqlstates":["23514"]}}}
103	2026-12-25 09:13:56.252499+00	end	shop	expired	return	\N	\N	{large-refund}	completed	pass	f	\N	\N	api	\N	\N	f	2026-12-25 09:13:56.103629+00	\N	2	t	2	\\x9d155ad883f5b52596bd92491182ee7b72ee9ab710e19bc3e4244962299e4480	{"format":1,"at":"2026-12-25T09:13:56.252499+00:00","kind":"end","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"expired","workflow":"return","ending":"completed","verdict":"pass","silent":false,"origin":"api","started_at":"2026-12-25T09:13:56.103629+00:00","rehearse":false,"records":2,"calls":2,"last_call_failed":true,"rules":["large-refund"],"data":{"run":{"id":"expired","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:56.103629+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","params":{"order_id":15}},"end":{"at":"2026-12-25T09:13:56.252499+00:00","committed":true}}}
104	2026-12-25 09:13:57.263802+00	open	shop	orphan	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x2b45c7b9826e9fccdea8e1a5e340d208d438ef947e351fadffe104dc5b7a7250	{"format":1,"at":"2026-12-25T09:13:57.263802+00:00","kind":"open","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"orphan","workflow":"return","data":{"run":{"id":"orphan","agent":"shop","workflow":"return","origin":"api","started_at":"2026-12-25T09:13:57.263802+00:00","policies":["returns"],"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","policy_set":"d760656cac4ec101401671c01428d91b700e7bfd3e4a693e07a436a31f386f29","params":{"order_id":16}}}}
105	2026-12-25 09:13:57.299878+00	decision	shop	orphan	return	\N	allowed	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\xc4db935352553c5b314fe8098cacd4d9eeede0b7fa74b0f236bdbef08f640fae	{"format":1,"at":"2026-12-25T09:13:57.299878+00:00","kind":"decision","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"orphan","workflow":"return","decision":"allowed","committed":true,"data":{"decision":{"id":"d-1a2ac7a793337b1eb0cdc08","subject":"commit","at":"2026-12-25T09:13:57.299878+00:00","decision":"allowed","kept":true,"committed":true,"policy_digest":"378e1af2a56f98c2f5d93be38e38b520bdc33c5c9e39362b67fe3e69a4108358","statements":["update orders set status = ?, tags = ? where id = ?","update stock set quantity = quantity + ?"],"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":16},"started_at":"2026-12-25T09:13:57.270210+00:00"}}, "tables":[["public","orders",[["id","integer","int4",0],["status","text","text",0],["total","numeric(10,2)","numeric",0],["tags","text[]","_text",0],["updated_at","timestamp with time zone","timestamptz",0]],["id"],0],["public","stock",[["sku","text","text",0],["quantity","integer","int4",0]],["sku"],0]],"rows":[[0,["16","paid","900.00","{}",null],["16","returned","900.00","{gift,\\"Zoë, ✓\\"}",null]],[1,["lamp","13"],["lamp","14"]]]}}
106	2026-12-25 09:13:57.30769+00	call	shop	orphan	return	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N	\\x126b0032df7135577ad39cc304c07d107982574856373cac1f31886f0b62e60c	{"format":1,"at":"2026-12-25T09:13:57.307690+00:00","kind":"call","sidecar":"68bdbe956f8c81ad","agent":"shop","run":"orphan","workflow":"return","data":{"call":{"id":"c-1","seq":1,"tool":"return_order","arguments":{"id":16},"started_at":"2026-12-25T09:13:57.270210+00:00","ended_at":"2026-12-25T09:13:57.307690+00:00","is_error":false,"outcome":"ok","retryable":false,"error":null,"decision":"allowed","findings":[],"refusal":null,"sqlstates":[]}}}
\.


--
-- Data for Name: former_roles; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.former_roles (role, schemas, managed) FROM stdin;
\.


--
-- Data for Name: gate_keys; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.gate_keys (digest, sidecar) FROM stdin;
\\xf6e89d1eb0438281c53c810b3a02b10f09803e68f31f372c6fcf335c256e2e3e	68bdbe956f8c81ad
\.


--
-- Data for Name: gated_roles; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.gated_roles (role, schemas, managed) FROM stdin;
shop_agent	{public}	t
\.


--
-- Data for Name: granted; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.granted (role, relation) FROM stdin;
shop_agent	public.orders
shop_agent	public.refunds_id_seq
shop_agent	public.refunds
shop_agent	public.stock
shop_agent	public.customers
\.


--
-- Data for Name: inbox; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.inbox (xid, "position", evidence) FROM stdin;
879	0/19E0958	\\x7b22666f726d6174223a312c226174223a22323032362d31322d32355430393a31333a35382e3137323833392b30303a3030222c226b696e64223a226465636973696f6e222c2273696465636172223a2236386264626539353666386338316164222c226167656e74223a2273686f70222c2272756e223a226f727068616e222c22776f726b666c6f77223a2272657475726e222c226465636973696f6e223a22616c6c6f776564222c22636f6d6d6974746564223a747275652c2264617461223a7b226465636973696f6e223a7b226964223a22642d3161326163376137633963373764663936653461393161222c227375626a656374223a22636f6d6d6974222c226174223a22323032362d31322d32355430393a31333a35382e3137323833392b30303a3030222c226465636973696f6e223a22616c6c6f776564222c226b657074223a747275652c22636f6d6d6974746564223a747275652c22706f6c6963795f646967657374223a2233373865316166326135366639386332663564393362653338653338623532306264633333633563396533393336326236376665336536396134313038333538222c2273746174656d656e7473223a5b22696e7365727420696e746f20726566756e64732076616c756573202864656661756c742c203f2c203f29225d7d2c20227461626c6573223a5b5b227075626c6963222c22726566756e6473222c5b5b226964222c22696e7465676572222c22696e7434222c315d2c5b226f726465725f6964222c22696e7465676572222c22696e7434222c305d2c5b22616d6f756e74222c226e756d657269632831302c3229222c226e756d65726963222c305d5d2c5b226964225d2c305d5d2c22726f7773223a5b5b302c6e756c6c2c5b223130222c223136222c22352e3030225d5d5d7d7d
\.


--
-- Data for Name: locks; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.locks (slot) FROM stdin;
847799
76718
57848
950484
\.


--
-- Data for Name: migrations; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.migrations (name, applied_at) FROM stdin;
database/001_capture.sql	2026-12-25 09:13:46.527731+00
ledger/001_entries.sql	2026-12-25 09:13:46.527731+00
ledger/002_leases.sql	2026-12-25 09:13:46.527731+00
database/002_watching.sql	2026-12-25 09:13:46.527731+00
ledger/003_approvals.sql	2026-12-25 09:13:46.527731+00
ledger/004_pruning.sql	2026-12-25 09:13:46.527731+00
\.


--
-- Data for Name: open_runs; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.open_runs (id, sidecar, started_at, ended) FROM stdin;
orphan	68bdbe956f8c81ad	2026-12-25 09:13:57.263802+00	f
\.


--
-- Data for Name: sidecars; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.sidecars (id, agent, expires_at, revoked, batches) FROM stdin;
68bdbe956f8c81ad	shop	2026-12-25 09:14:02.763794+00	f	4
\.


--
-- Data for Name: unjudged; Type: TABLE DATA; Schema: statewatch; Owner: owner
--

COPY statewatch.unjudged (xid, listed, probing, places) FROM stdin;
\.


--
-- Name: refunds_id_seq; Type: SEQUENCE SET; Schema: public; Owner: owner
--

SELECT pg_catalog.setval('public.refunds_id_seq', 10, true);


--
-- Name: customers customers_pkey; Type: CONSTRAINT; Schema: public; Owner: owner
--

ALTER TABLE ONLY public.customers
    ADD CONSTRAINT customers_pkey PRIMARY KEY (id);


--
-- Name: orders orders_pkey; Type: CONSTRAINT; Schema: public; Owner: owner
--

ALTER TABLE ONLY public.orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (id);


--
-- Name: refunds refunds_pkey; Type: CONSTRAINT; Schema: public; Owner: owner
--

ALTER TABLE ONLY public.refunds
    ADD CONSTRAINT refunds_pkey PRIMARY KEY (id);


--
-- Name: stock stock_pkey; Type: CONSTRAINT; Schema: public; Owner: owner
--

ALTER TABLE ONLY public.stock
    ADD CONSTRAINT stock_pkey PRIMARY KEY (sku);


--
-- Name: approvals approvals_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.approvals
    ADD CONSTRAINT approvals_pkey PRIMARY KEY (id);


--
-- Name: chain chain_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.chain
    ADD CONSTRAINT chain_pkey PRIMARY KEY (single);


--
-- Name: entries entries_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.entries
    ADD CONSTRAINT entries_pkey PRIMARY KEY (seq);


--
-- Name: former_roles former_roles_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.former_roles
    ADD CONSTRAINT former_roles_pkey PRIMARY KEY (role);


--
-- Name: gate_keys gate_keys_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.gate_keys
    ADD CONSTRAINT gate_keys_pkey PRIMARY KEY (digest);


--
-- Name: gated_roles gated_roles_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.gated_roles
    ADD CONSTRAINT gated_roles_pkey PRIMARY KEY (role);


--
-- Name: granted granted_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.granted
    ADD CONSTRAINT granted_pkey PRIMARY KEY (role, relation);


--
-- Name: locks locks_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.locks
    ADD CONSTRAINT locks_pkey PRIMARY KEY (slot);


--
-- Name: migrations migrations_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (name);


--
-- Name: open_runs open_runs_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.open_runs
    ADD CONSTRAINT open_runs_pkey PRIMARY KEY (id);


--
-- Name: sidecars sidecars_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.sidecars
    ADD CONSTRAINT sidecars_pkey PRIMARY KEY (id);


--
-- Name: unjudged unjudged_pkey; Type: CONSTRAINT; Schema: statewatch; Owner: owner
--

ALTER TABLE ONLY statewatch.unjudged
    ADD CONSTRAINT unjudged_pkey PRIMARY KEY (xid, listed);


--
-- Name: approvals_expires_at_idx; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX approvals_expires_at_idx ON statewatch.approvals USING btree (expires_at) WHERE (state = 'pending'::text);


--
-- Name: approvals_fingerprint_expires_at_idx; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX approvals_fingerprint_expires_at_idx ON statewatch.approvals USING btree (fingerprint, expires_at);


--
-- Name: approvals_requested_at_idx; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX approvals_requested_at_idx ON statewatch.approvals USING btree (requested_at);


--
-- Name: attempts_by_model; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX attempts_by_model ON statewatch.entries USING btree (model, at, seq) WHERE (task IS NOT NULL);


--
-- Name: captured_by_transaction; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX captured_by_transaction ON statewatch.captured USING btree (xid);


--
-- Name: endings; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX endings ON statewatch.entries USING btree (at, seq) INCLUDE (verdict, silent) WHERE (ending IS NOT NULL);


--
-- Name: endings_by_agent; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX endings_by_agent ON statewatch.entries USING btree (agent, at, seq) WHERE (ending IS NOT NULL);


--
-- Name: endings_by_task; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX endings_by_task ON statewatch.entries USING btree (task, at, seq) WHERE (task IS NOT NULL);


--
-- Name: endings_by_workflow; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX endings_by_workflow ON statewatch.entries USING btree (workflow, at, seq) WHERE (ending IS NOT NULL);


--
-- Name: entries_by_ref; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX entries_by_ref ON statewatch.entries USING btree (ref, seq) WHERE (ref IS NOT NULL);


--
-- Name: entries_by_rule; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX entries_by_rule ON statewatch.entries USING gin (rules) WHERE (rules IS NOT NULL);


--
-- Name: entries_by_run; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX entries_by_run ON statewatch.entries USING btree (run) WHERE (run IS NOT NULL);


--
-- Name: entries_of_no_run; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX entries_of_no_run ON statewatch.entries USING btree (kind, seq) WHERE (run IS NULL);


--
-- Name: failures; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX failures ON statewatch.entries USING btree (verdict, at, seq) WHERE (verdict <> 'pass'::text);


--
-- Name: inbox_xid_idx; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX inbox_xid_idx ON statewatch.inbox USING btree (xid);


--
-- Name: refusals; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX refusals ON statewatch.entries USING btree (at, seq) INCLUDE (kind, decision) WHERE (decision <> 'allowed'::text);


--
-- Name: silent_failures; Type: INDEX; Schema: statewatch; Owner: owner
--

CREATE INDEX silent_failures ON statewatch.entries USING btree (at, seq) WHERE silent;


--
-- Name: customers statewatch_571e8bd966a8; Type: TRIGGER; Schema: public; Owner: owner
--

CREATE TRIGGER statewatch_571e8bd966a8 AFTER INSERT OR DELETE OR UPDATE ON public.customers FOR EACH ROW WHEN ((SESSION_USER = 'shop_agent'::name)) EXECUTE FUNCTION statewatch.capture();

ALTER TABLE public.customers ENABLE ALWAYS TRIGGER statewatch_571e8bd966a8;


--
-- Name: orders statewatch_571e8bd966a8; Type: TRIGGER; Schema: public; Owner: owner
--

CREATE TRIGGER statewatch_571e8bd966a8 AFTER INSERT OR DELETE OR UPDATE ON public.orders FOR EACH ROW WHEN ((SESSION_USER = 'shop_agent'::name)) EXECUTE FUNCTION statewatch.capture();

ALTER TABLE public.orders ENABLE ALWAYS TRIGGER statewatch_571e8bd966a8;


--
-- Name: refunds statewatch_571e8bd966a8; Type: TRIGGER; Schema: public; Owner: owner
--

CREATE TRIGGER statewatch_571e8bd966a8 AFTER INSERT OR DELETE OR UPDATE ON public.refunds FOR EACH ROW WHEN ((SESSION_USER = 'shop_agent'::name)) EXECUTE FUNCTION statewatch.capture();

ALTER TABLE public.refunds ENABLE ALWAYS TRIGGER statewatch_571e8bd966a8;


--
-- Name: stock statewatch_571e8bd966a8; Type: TRIGGER; Schema: public; Owner: owner
--

CREATE TRIGGER statewatch_571e8bd966a8 AFTER INSERT OR DELETE OR UPDATE ON public.stock FOR EACH ROW WHEN ((SESSION_USER = 'shop_agent'::name)) EXECUTE FUNCTION statewatch.capture();

ALTER TABLE public.stock ENABLE ALWAYS TRIGGER statewatch_571e8bd966a8;


--
-- Name: unjudged commit_guard; Type: TRIGGER; Schema: statewatch; Owner: owner
--

CREATE CONSTRAINT TRIGGER commit_guard AFTER INSERT OR UPDATE ON statewatch.unjudged DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION statewatch.guard();

ALTER TABLE statewatch.unjudged ENABLE ALWAYS TRIGGER commit_guard;


--
-- Name: SCHEMA statewatch; Type: ACL; Schema: -; Owner: owner
--

GRANT USAGE ON SCHEMA statewatch TO statewatch_ledger;
GRANT USAGE ON SCHEMA statewatch TO PUBLIC;


--
-- Name: PROCEDURE add_triggers(IN gated name, IN schemas name[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON PROCEDURE statewatch.add_triggers(IN gated name, IN schemas name[]) FROM PUBLIC;


--
-- Name: FUNCTION append_evidence(evidence bytea); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.append_evidence(evidence bytea) FROM PUBLIC;


--
-- Name: FUNCTION capture(); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.capture() FROM PUBLIC;


--
-- Name: TABLE approvals; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT ON TABLE statewatch.approvals TO statewatch_ledger;


--
-- Name: FUNCTION claim_approvals(agent_name text, run_id text, workflow_name text, needs json, lasting numeric, attempt text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.claim_approvals(agent_name text, run_id text, workflow_name text, needs json, lasting numeric, attempt text) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.claim_approvals(agent_name text, run_id text, workflow_name text, needs json, lasting numeric, attempt text) TO statewatch_ledger;


--
-- Name: FUNCTION decide_approval(approval_id text, yes boolean, who text, why text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.decide_approval(approval_id text, yes boolean, who text, why text) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.decide_approval(approval_id text, yes boolean, who text, why text) TO statewatch_ledger;


--
-- Name: FUNCTION entry(kind text, head jsonb, data text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.entry(kind text, head jsonb, data text) FROM PUBLIC;


--
-- Name: FUNCTION extend_chain(bodies text[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.extend_chain(bodies text[]) FROM PUBLIC;


--
-- Name: PROCEDURE grant_rows(IN gated name, IN schemas name[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON PROCEDURE statewatch.grant_rows(IN gated name, IN schemas name[]) FROM PUBLIC;


--
-- Name: FUNCTION guard(); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.guard() FROM PUBLIC;


--
-- Name: TABLE entries; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT ON TABLE statewatch.entries TO statewatch_ledger;


--
-- Name: FUNCTION has_ended(run_id text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.has_ended(run_id text) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.has_ended(run_id text) TO statewatch_ledger;


--
-- Name: FUNCTION images(relid oid, before text, after text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.images(relid oid, before text, after text) FROM PUBLIC;


--
-- Name: FUNCTION open_run(run_id text, sidecar_id text, started timestamp with time zone, entry bytea); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.open_run(run_id text, sidecar_id text, started timestamp with time zone, entry bytea) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.open_run(run_id text, sidecar_id text, started timestamp with time zone, entry bytea) TO statewatch_ledger;


--
-- Name: FUNCTION prune(before timestamp with time zone, dry_run boolean); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.prune(before timestamp with time zone, dry_run boolean) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.prune(before timestamp with time zone, dry_run boolean) TO statewatch_ledger;


--
-- Name: FUNCTION record_approval(approval statewatch.approvals, attempt text); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.record_approval(approval statewatch.approvals, attempt text) FROM PUBLIC;


--
-- Name: FUNCTION relations_in(schemas name[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.relations_in(schemas name[]) FROM PUBLIC;


--
-- Name: FUNCTION renew_lease(sidecar_id text, seconds double precision, key_digest bytea); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.renew_lease(sidecar_id text, seconds double precision, key_digest bytea) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.renew_lease(sidecar_id text, seconds double precision, key_digest bytea) TO statewatch_ledger;


--
-- Name: FUNCTION return_approvals(ids text[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.return_approvals(ids text[]) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.return_approvals(ids text[]) TO statewatch_ledger;


--
-- Name: TABLE gate_keys; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE statewatch.gate_keys TO statewatch_ledger;


--
-- Name: TABLE sidecars; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE statewatch.sidecars TO statewatch_ledger;


--
-- Name: FUNCTION revoke_expired_leases(); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.revoke_expired_leases() FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.revoke_expired_leases() TO statewatch_ledger;


--
-- Name: FUNCTION seal(wait boolean, sweep boolean); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.seal(wait boolean, sweep boolean) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.seal(wait boolean, sweep boolean) TO statewatch_ledger;


--
-- Name: PROCEDURE unwatch(IN gated name); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON PROCEDURE statewatch.unwatch(IN gated name) FROM PUBLIC;


--
-- Name: FUNCTION unwatched(written oid[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.unwatched(written oid[]) FROM PUBLIC;


--
-- Name: PROCEDURE watch(IN gated name, IN wanted name[], IN created boolean, IN migrated boolean); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON PROCEDURE statewatch.watch(IN gated name, IN wanted name[], IN created boolean, IN migrated boolean) FROM PUBLIC;


--
-- Name: PROCEDURE withhold(IN migrated boolean); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON PROCEDURE statewatch.withhold(IN migrated boolean) FROM PUBLIC;


--
-- Name: FUNCTION write_batch(sidecar_id text, batch bigint, lines bytea[], ends text[], owners text[]); Type: ACL; Schema: statewatch; Owner: owner
--

REVOKE ALL ON FUNCTION statewatch.write_batch(sidecar_id text, batch bigint, lines bytea[], ends text[], owners text[]) FROM PUBLIC;
GRANT ALL ON FUNCTION statewatch.write_batch(sidecar_id text, batch bigint, lines bytea[], ends text[], owners text[]) TO statewatch_ledger;


--
-- Name: TABLE customers; Type: ACL; Schema: public; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE public.customers TO shop_agent;


--
-- Name: TABLE orders; Type: ACL; Schema: public; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE public.orders TO shop_agent;


--
-- Name: TABLE refunds; Type: ACL; Schema: public; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE public.refunds TO shop_agent;


--
-- Name: SEQUENCE refunds_id_seq; Type: ACL; Schema: public; Owner: owner
--

GRANT SELECT,USAGE ON SEQUENCE public.refunds_id_seq TO shop_agent;


--
-- Name: TABLE stock; Type: ACL; Schema: public; Owner: owner
--

GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE public.stock TO shop_agent;


--
-- Name: TABLE chain; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT ON TABLE statewatch.chain TO statewatch_ledger;


--
-- Name: TABLE inbox; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT ON TABLE statewatch.inbox TO statewatch_ledger;


--
-- Name: COLUMN inbox.evidence; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT INSERT(evidence) ON TABLE statewatch.inbox TO statewatch_ledger;


--
-- Name: TABLE open_runs; Type: ACL; Schema: statewatch; Owner: owner
--

GRANT SELECT,INSERT,UPDATE ON TABLE statewatch.open_runs TO statewatch_ledger;


--
-- PostgreSQL database dump complete
--


