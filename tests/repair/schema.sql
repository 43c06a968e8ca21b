create table customers (id int primary key, name text, email text unique check (email like '%@%'), note text);
create table orders (
    id serial primary key,
    customer int references customers on delete cascade on update cascade,
    referrer int references customers on delete set null,
    total numeric
);
create table lines (order_id int references orders on delete cascade on update cascade, sku text, primary key (order_id, sku));
insert into customers values (1, 'Ann', 'a@x'), (2, 'Bo', 'b@x'), (3, 'Cy', 'c@x');
insert into orders values (101, 1, 2, 25), (102, 2, 1, 30);
insert into lines values (101, 'lamp'), (101, 'desk'), (102, 'lamp');

create table teams (id int primary key, lead int not null);
create table staff (id int primary key, team int not null references teams on delete restrict, boss int references staff);
insert into teams values (1, 1);
insert into staff values (1, 1, 2), (2, 1, 1);
alter table teams add foreign key (lead) references staff;

create table seats (id int primary key, place int not null unique check (place between 1 and 4));
insert into seats values (1, 1), (2, 2), (3, 3);
create table addresses (id int primary key, is_default boolean not null, rank int not null unique);
create unique index on addresses ((1)) where is_default;
create table parcels (id int primary key, address int references addresses on delete cascade);
insert into addresses values (1, true, 1), (2, false, 2), (3, false, 3);
insert into parcels values (1, 1), (2, 2);

create table tickets (id int generated always as identity primary key, n int, twice int generated always as (n * 2) stored, serial_no int generated always as identity);
insert into tickets (n) values (1), (2);
create table events (id int, region text, body text, primary key (id, region)) partition by list (region);
create table events_eu partition of events for values in ('eu');
create table events_us (body text, region text not null, id int not null);
alter table events attach partition events_us for values in ('us');
insert into events values (1, 'eu', 'a'), (2, 'us', 'b');
create table animals (id int primary key, name text);
create table dogs (primary key (id)) inherits (animals);
insert into animals values (1, 'cat');
insert into dogs values (1, 'dog');
create table marks (who text, doc json) partition by list (who);
create table marks_a partition of marks for values in ('a');
create table marks_rest partition of marks default;
insert into marks values ('a', '{}'), ('a', '{}'), ('a', '{}'), ('b', null), (null, 'null');

create type mood as enum ('sad', 'glad');
create type pair as (a int, b text);
create domain positive as int not null check (value > 0);
create schema "Odd $undo$";
create table "Odd $undo$"."it's %s ""x""" (
    "the key" text primary key, t json, b jsonb, l float8, n float4, known numeric, undo_row text[],
    undo_digest bytea, "a:b" timestamptz, i interval, m mood, p positive default 1, c pair, pad char(4),
    flag boolean, spot point, net inet, bits bit(3), span int4range, page xml
);
insert into "Odd $undo$"."it's %s ""x""" values (
    E'k''; \\q\n:x $undo1$ \x1b[2J é', '{"b": 1,  "b": 2}', 'null', 0.1::float8 + 0.2, '-0', 25.00,
    '[0:2]={NULL,"NULL",""}', '\x005c27', '2024-03-31 02:30:00.000001+05:45', '-1 day +2 hours', 'sad',
    7, '(,)', 'a', true, '(1.5,2)', '10.0.0.1', '101', '[1,5)', 'a<b/>'
);

create table accounts (id int primary key, balance int not null, updated_at timestamptz);
create table payments (id int primary key, account int references accounts, amount int);
create table audit_log (id serial primary key, what text);
create table notes (id int primary key, body text, updated_at timestamptz);
create table counters (id int primary key, n int, hits int);
insert into accounts values (1, 100);
insert into notes values (1, 'a', '2020-01-01');
insert into counters values (1, 0, 0), (2, 0, 0);
create function pay() returns trigger language plpgsql as $$ begin
    update accounts set balance = balance + coalesce(new.amount, 0) - coalesce(old.amount, 0)
    where id = coalesce(new.account, old.account);
    return null;
end $$;
create trigger pay after insert or delete on payments for each row execute function pay();
create function touch() returns trigger language plpgsql as $$ begin
    new.updated_at := now();
    insert into audit_log (what) values (new.body);
    return new;
end $$;
create trigger touch before update on notes for each row execute function touch();
create function hit() returns trigger language plpgsql as $$ begin
    update counters set hits = hits + 1 where id = 2;
    return null;
end $$;
create trigger hit after update on counters for each row when (new.n < old.n) execute function hit();

create table users (id int primary key, name text, ssn text);
insert into users values (1, 'Ann', '111'), (2, 'Bo', '222'), (3, 'Cy', '333');
create table drafts (id int primary key, body text, old text);
create table bulk (id int primary key, n int, wide text);
create table private (id int primary key, n int);
insert into private values (1, 1);
alter table private enable row level security;
create policy agents on private using (true);
