params: {user_id: ana}
given:
  users: [{user_id: ana}, {user_id: ben}]
  payment_methods:
    - {user_id: ana, payment_id: card, source: credit_card}
    - {user_id: ana, payment_id: paypal, source: paypal}
    - {user_id: ana, payment_id: gift, source: gift_card, balance: 5}
  variants:
    - {item_id: red-mug, product_id: mug, price: 10}
    - {item_id: blue-mug, product_id: mug, price: 20}
    - {item_id: gold-mug, product_id: mug, price: 30, available: false}
    - {item_id: lamp, product_id: lamp, price: 10}
  orders:
    - {order_id: A, user_id: ana, status: pending}
    - {order_id: B, user_id: ana, status: delivered}
    - {order_id: C, user_id: ben, status: pending}
  order_items:
    - {order_id: A, line: 1, item_id: red-mug, price: 10}
    - {order_id: B, line: 1, item_id: red-mug, price: 10}
    - {order_id: C, line: 1, item_id: red-mug, price: 10}
  payments:
    - {order_id: A, seq: 1, kind: payment, amount: 10, payment_id: card}
    - {order_id: B, seq: 1, kind: payment, amount: 10, payment_id: card}

cases:
  - name: a cancellation with its refund, and an exchange
    calls:
      - tool: cancel
        sql: |
          update orders set status = 'cancelled', cancel_reason = 'no longer needed' where order_id = 'A';
          insert into payments values ('A', 2, 'refund', 10, 'card')
      - tool: exchange
        sql: |
          update orders set status = 'exchange requested', request_items = '{red-mug}',
            request_new_items = '{blue-mug}', request_payment_id = 'card', request_price_difference = 10
          where order_id = 'B'
    verdict: pass

  - name: another customer's order
    calls:
      - {tool: set_address, sql: update orders set city = 'Leeds' where order_id = 'C'}
      - {tool: change_items, sql: update order_items set item_id = 'blue-mug' where order_id = 'C'}
    findings: [own-account-only, own-orders-only]

  - name: changing an order that was delivered
    calls:
      - {tool: change_items, sql: update orders set status = 'pending (item modified)' where order_id = 'B'}
      - {tool: set_address, sql: update orders set city = 'Leeds' where order_id = 'B'}
    findings: [status-follows-the-rules, address-changes-while-pending]

  - name: a cancellation for another reason, with no refund
    calls:
      - tool: cancel
        sql: update orders set status = 'cancelled', cancel_reason = 'too slow' where order_id = 'A'
    findings: [cancellation-has-a-reason, cancellation-is-refunded]

  - name: a mug changed for a lamp
    calls:
      - {tool: change_items, sql: update order_items set item_id = 'lamp' where order_id = 'A'}
    findings: [new-item-is-a-variant-in-stock]

  - name: an exchange for what is sold out, on a gift card that is too small
    calls:
      - tool: exchange
        sql: |
          update orders set status = 'exchange requested', request_items = '{red-mug}',
            request_new_items = '{gold-mug}', request_payment_id = 'gift', request_price_difference = 20
          where order_id = 'B'
    findings: [exchange-is-for-variants-in-stock, exchange-can-be-paid]

  - name: returning one mug twice, to another method
    calls:
      - tool: return
        sql: |
          update orders set status = 'return requested', request_items = '{red-mug,red-mug}',
            request_payment_id = 'paypal'
          where order_id = 'B'
    findings: [requested-items-were-ordered, return-goes-to-its-source-or-a-gift-card]

  - name: paying with what the customer does not have
    calls:
      - {tool: pay, sql: "insert into payments values ('A', 2, 'payment', 10, 'other')"}
      - {tool: pay, sql: update payment_methods set balance = balance - 10 where payment_id = 'gift'}
    findings: [payments-use-own-methods, gift-cards-are-not-overdrawn]
