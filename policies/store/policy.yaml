# yaml-language-server: $schema=../policy.schema.json
version: 1
name: store
description: What holds in every conversation. It has no `allow`, so the intents say what may change.
workflows: [store]
mode: enforce
params: {user_id: text}

define:
  owner(id): select o.user_id from orders o where o.order_id = id
  in_wallet(id): exists (select from payment_methods m where m.user_id = :user_id and m.payment_id = id)
  products(items): |
    array(select v.product_id from unnest(items) as listed(item_id)
          left join variants v using (item_id) order by 1)
  becomes(state): new.status = state and old.status <> state

require:
  - name: own-account-only
    table: [users, orders, payment_methods]
    check: coalesce(old.user_id, :user_id) = :user_id and coalesce(new.user_id, :user_id) = :user_id
    message: This record belongs to another customer.
  - name: own-orders-only
    table: [order_items, payments]
    check: owner(coalesce(new.order_id, old.order_id)) = :user_id
    message: This order belongs to another customer.

  - name: status-follows-the-rules
    table: orders
    op: update
    where: new.status <> old.status
    check: |
      (old.status, new.status) in (
        ('pending', 'cancelled'), ('pending', 'pending (item modified)'),
        ('delivered', 'return requested'), ('delivered', 'exchange requested'))
    message: Cancel or modify only a pending order, and return or exchange only a delivered one, once.
  - name: address-changes-while-pending
    table: orders
    op: update
    where: |
      (new.address1, new.address2, new.city, new.state, new.zip, new.country)
      is distinct from (old.address1, old.address2, old.city, old.state, old.zip, old.country)
    check: old.status like 'pending%'
    message: The address of an order can change only while it is pending.

  - name: cancellation-has-a-reason
    table: orders
    where: becomes('cancelled')
    check: new.cancel_reason in ('no longer needed', 'ordered by mistake')
    message: The reason must be `no longer needed` or `ordered by mistake`.
  - name: cancellation-is-refunded
    table: orders
    where: becomes('cancelled')
    check: |
      (select sum(case p.kind when 'payment' then p.amount else -p.amount end)
       from payments p where p.order_id = new.order_id) = 0
    message: A cancelled order is refunded what was paid for it, no more and no less.

  - name: new-item-is-a-variant-in-stock
    table: order_items
    op: update
    where: new.item_id <> old.item_id
    check: |
      products(array[new.item_id]) = products(array[old.item_id])
      and (select v.available from variants v where v.item_id = new.item_id)
    message: An item can be changed only for an available variant of the same product.
  - name: requested-items-were-ordered
    table: orders
    where: becomes('return requested') or becomes('exchange requested')
    check: |
      cardinality(new.request_items) > 0 and not exists (
        select unnest(new.request_items)
        except all
        select i.item_id from order_items i where i.order_id = new.order_id)
    message: Only items of this order can be returned or exchanged.
  - name: exchange-is-for-variants-in-stock
    table: orders
    where: becomes('exchange requested')
    check: |
      products(new.request_new_items) = products(new.request_items)
      and not exists (select from variants v where v.item_id = any (new.request_new_items) and not v.available)
    message: Each item can be exchanged only for an available variant of the same product.
  - name: exchange-can-be-paid
    table: orders
    where: becomes('exchange requested')
    check: |
      exists (select from payment_methods m
              where m.user_id = :user_id and m.payment_id = new.request_payment_id
                and (m.source <> 'gift_card' or m.balance >= new.request_price_difference))
    message: The difference needs one of the customer's payment methods, and a gift card must cover it.
  - name: return-goes-to-its-source-or-a-gift-card
    table: orders
    where: becomes('return requested')
    check: |
      exists (select from payments p where p.order_id = new.order_id and p.kind = 'payment'
                and p.payment_id = new.request_payment_id)
      or exists (select from payment_methods m where m.user_id = :user_id
                   and m.payment_id = new.request_payment_id and m.source = 'gift_card')
    message: Refund a return to the method that paid for it, or to one of the customer's gift cards.

  - name: payments-use-own-methods
    table: payments
    op: insert
    check: in_wallet(new.payment_id)
    message: That payment method is not the customer's.
  - name: gift-cards-are-not-overdrawn
    table: payment_methods
    where: new.source = 'gift_card'
    check: new.balance >= 0
    message: The gift card does not cover that.
