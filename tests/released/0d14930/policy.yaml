# Between them, these policies use every key of version 1.
version: 1
name: returns
description: A return restocks the item, and may refund up to what was paid.
workflows: [return, whole_return]
mode: enforce
commit: per_transaction
params: {order_id: integer}
ignore: ["*.updated_at"]
unordered: [orders.tags]
define:
  refunded(wanted): (select coalesce(sum(r.amount), 0) from refunds r where r.order_id = wanted)
expect:
  - name: order-is-returned
    message: Mark the order as returned.
    table: orders
    op: update
    where: new.id = :order_id
    values: {status: returned}
    columns: [tags]
    count: 1
  - name: each-return-restocks
    for_each: {table: orders, op: update, where: new.status = 'returned'}
    table: stock
    op: update
    key: {sku: lamp}
    computed: {quantity: old.quantity + 1}
    count: {min: 1, max: 1}
allow:
  - {name: refund, table: refunds, op: [insert], check: new.amount > 0, count: 2}
require:
  - name: within-the-total
    table: refunds
    op: insert
    lock: new.order_id
    check: refunded(new.order_id) <= (select o.total from orders o where o.id = new.order_id)
  - name: no-empty-promise
    at: end
    when: :reply ilike '%refunded%'
    for_each: {query: "select id from orders where id = :order_id"}
    check: refunded(each.id) > 0
  - {name: no-mass-mail, tool: send_mail, check: "arguments->>'to' <> 'everyone'"}
approve:
  - {name: large-refund, table: refunds, where: new.amount > 500}
tools: ["get_*", return_order, refund, send_mail]
---
version: 1
name: whole-returns
workflows: whole_return
mode: enforce
commit: per_run
allow: [{table: [orders, stock, refunds]}]
expect: [{name: is-refunded, table: refunds, op: insert}]
---
version: 1
name: contacts
workflows: [contact]
mode: observe
params: {email: text}
allow:
  - {name: own-address, table: customers, computed: {email: ":email"}}
  - {name: only-wins, table: "lead*", values: {stage: won}}
require:
  - {name: no-deletes, table: "*", op: delete, check: false}
