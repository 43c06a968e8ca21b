create table orders (
    id int primary key,
    status text not null default 'paid',
    total numeric(10, 2) not null default 900,
    tags text[] not null default '{}',
    updated_at timestamptz
);
create table refunds (id serial primary key, order_id int not null, amount numeric(10, 2) not null);
create table stock (sku text primary key, quantity int not null);
create table customers (id int primary key, email text);
