# yaml-language-server: $schema=../policy.schema.json
# One policy for each thing that a customer may want. Each says what kind of change is due, and to
# which record, but not its values.
version: 1
name: store-cancel
workflows: [cancel_order]
params: {user_id: text, order_id: text}
expect:
  - name: order-is-cancelled
    table: orders
    op: update
    where: new.order_id = :order_id
    values: {status: cancelled}
    columns: [cancel_reason]
  - name: order-is-refunded
    table: payments
    op: insert
    where: new.order_id = :order_id and new.kind = 'refund'
    count: {min: 1}
allow:
  - {name: gift-card-balances, table: payment_methods, op: update, where: new.user_id = :user_id, columns: [balance]}
---
version: 1
name: store-return
workflows: [return_items]
params: {order_id: text}
expect:
  - name: return-is-requested
    table: orders
    op: update
    where: new.order_id = :order_id
    values: {status: return requested}
    columns: [request_items, request_payment_id]
---
version: 1
name: store-exchange
workflows: [exchange_items]
params: {order_id: text}
expect:
  - name: exchange-is-requested
    table: orders
    op: update
    where: new.order_id = :order_id
    values: {status: exchange requested}
    columns: ["request_*"]
---
version: 1
name: store-items
workflows: [change_items]
params: {user_id: text, order_id: text}
expect:
  - name: order-is-modified
    table: orders
    op: update
    where: new.order_id = :order_id
    values: {status: pending (item modified)}
  - name: items-change
    table: order_items
    op: update
    where: new.order_id = :order_id
    columns: [item_id, price]
    count: {min: 1}
allow:
  - {name: difference-is-settled, table: payments, op: insert, where: new.order_id = :order_id, count: 1}
  - {name: gift-card-balances, table: payment_methods, op: update, where: new.user_id = :user_id, columns: [balance]}
---
version: 1
name: store-payment
workflows: [change_payment]
params: {user_id: text, order_id: text}
expect:
  - name: new-method-is-charged
    table: payments
    op: insert
    where: new.order_id = :order_id and new.kind = 'payment'
  - name: old-method-is-refunded
    table: payments
    op: insert
    where: new.order_id = :order_id and new.kind = 'refund'
allow:
  - {name: gift-card-balances, table: payment_methods, op: update, where: new.user_id = :user_id, columns: [balance]}
---
version: 1
name: store-order-address
workflows: [change_order_address]
params: {order_id: text}
expect:
  - name: order-is-readdressed
    table: orders
    op: update
    where: |
      new.order_id = :order_id
      and (new.address1, new.address2, new.city, new.state, new.zip, new.country)
          is distinct from (old.address1, old.address2, old.city, old.state, old.zip, old.country)
    columns: [address1, address2, city, state, zip, country]
---
version: 1
name: store-default-address
workflows: [change_default_address]
params: {user_id: text}
expect:
  - name: customer-is-readdressed
    table: users
    op: update
    where: new.user_id = :user_id
    columns: [address1, address2, city, state, zip, country]
