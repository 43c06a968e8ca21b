-- Turns the demo's desk into a database with all that people's databases have. The owner runs it.

-- Partitions.
alter table tickets rename to early_tickets;
create table tickets (like early_tickets including all) partition by range (id);
alter table tickets attach partition early_tickets default;
create table later_tickets partition of tickets for values from (1000) to (maxvalue);

-- What the database computes and maintains.
alter table orders add is_open boolean generated always as (status = 'paid') stored;
alter table orders add touched_at timestamptz;
create trigger touch before update on orders
for each row execute function extensions.moddatetime(touched_at);
do $$ begin
    if current_setting('server_version_num')::integer >= 180000 then
        execute $virtual$
            alter table orders
            add owed numeric generated always as (case status when 'cancelled' then total end) virtual
        $virtual$;
    end if;
end $$;

-- A rule finds these shipments stuck only if it compares as the application does.
alter table shipments drop constraint shipments_status_check, alter status type extensions.citext;
update shipments set status = upper(status);

-- Text that json takes and jsonb does not.
alter table customers add imported json default '{"note": "a\u0000b"}';

-- Row security. A rule that missed the hidden shipments would let a stuck parcel's ticket be solved.
alter table shipments enable row level security, force row level security;
create policy by_depot on shipments using (current_setting('app.depot', true) = 'north');
alter table orders add tenant text default 'shop', enable row level security;
create policy by_tenant on orders using (tenant = current_setting('app.tenant'));

-- An audit trail that the agent has no right on.
create schema audit;
create table audit.log (id serial primary key, relation text, op text);
create function audit.note() returns trigger language plpgsql security definer as $$ begin
    insert into audit.log (relation, op) values (tg_table_name, tg_op);
    return null;
end $$;
create trigger audited after update on tickets for each row execute function audit.note();

-- A webhook, by way of a temporary table and an extension's queue.
create function hook() returns trigger language plpgsql as $$ begin
    create temp table urls as select '/changed/' || new.id as url;
    perform net.post(url) from urls;
    drop table urls;
    return null;
end $$;
create trigger hook after update on customers for each row execute function hook();
