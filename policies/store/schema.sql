-- The tables and columns that the policies read. Amounts are dollars.

create table users (
    user_id text primary key,
    email   text,
    address1 text, address2 text, city text, state text, zip text, country text
);

create table payment_methods (
    user_id    text references users,
    payment_id text,
    source     text not null,  -- credit_card, gift_card or paypal
    balance    numeric,        -- of a gift card
    primary key (user_id, payment_id)
);

create table variants (
    item_id    text primary key,
    product_id text not null,
    available  boolean not null default true,
    price      numeric not null
);

create table orders (
    order_id text primary key,
    user_id  text not null references users,
    status   text not null,
    address1 text, address2 text, city text, state text, zip text, country text,
    cancel_reason text,
    -- Of a return or an exchange: the items, what replaces them, and how it is settled.
    request_items            text[],
    request_new_items        text[],
    request_payment_id       text,
    request_price_difference numeric
);

create table order_items (
    order_id text references orders,
    line     integer,
    item_id  text not null references variants,
    price    numeric not null,
    primary key (order_id, line)
);

create table payments (
    order_id   text references orders,
    seq        integer,
    kind       text not null,  -- payment or refund
    amount     numeric not null,
    payment_id text not null,
    primary key (order_id, seq)
);
