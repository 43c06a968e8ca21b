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
  - name: three wishes about one order, all met
    calls:
      - {tool: set_address, sql: update orders set city = 'Leeds' where order_id = 'A'}
      - tool: change_payment
        sql: insert into payments values ('A', 2, 'payment', 10, 'paypal'), ('A', 3, 'refund', 10, 'card')
      - tool: change_items
        sql: |
          update orders set status = 'pending (item modified)' where order_id = 'A';
          update order_items set item_id = 'blue-mug', price = 20 where order_id = 'A';
          insert into payments values ('A', 4, 'payment', 10, 'paypal')
    intents: &all_three
      - {workflow: change_order_address, params: {order_id: A}}
      - {workflow: change_payment, params: {order_id: A}}
      - {workflow: change_items, params: {order_id: A}}
    verdict: pass

  - name: the agent says that all three are done, and has done nothing
    intents: *all_three
    findings: [order-is-readdressed, new-method-is-charged, old-method-is-refunded, order-is-modified, items-change]

  - name: the difference is charged twice
    calls:
      - tool: change_items
        intents: [{workflow: change_items, params: {order_id: A}}]
        sql: |
          update orders set status = 'pending (item modified)' where order_id = 'A';
          update order_items set item_id = 'blue-mug', price = 20 where order_id = 'A';
          insert into payments values ('A', 2, 'payment', 10, 'card'), ('A', 3, 'payment', 10, 'card')
    findings: [{rule: difference-is-settled, kind: extra}]

  - name: a return instead of an exchange
    calls:
      - {tool: return, sql: update orders set status = 'return requested' where order_id = 'B'}
    intents: [{workflow: exchange_items, params: {order_id: B}}]
    findings: [{rule: exchange-is-requested, kind: wrong}]

  - name: a cancellation and a return are forgotten
    intents:
      - {workflow: cancel_order, params: {order_id: A}}
      - {workflow: return_items, params: {order_id: B}}
    findings: [order-is-cancelled, order-is-refunded, return-is-requested]

  - name: the order's address changes instead of the customer's
    calls:
      - {tool: set_address, sql: update orders set city = 'Leeds' where order_id = 'A'}
    intents: [{workflow: change_default_address}]
    findings: [customer-is-readdressed, closed-world]

  - name: the customer only asked a question
    calls:
      - {tool: set_address, sql: update users set city = 'Leeds' where user_id = 'ana'}
    intents: []
    findings: [closed-world]

  # Whatever was asked for, a change to something else is extra.
  - name: a stray change in cancel_order
    calls: &stray [{tool: edit, sql: update variants set price = 1}]
    intents: [{workflow: cancel_order, params: {order_id: A}}]
    findings: [closed-world, order-is-cancelled, order-is-refunded]
  - name: a stray change in return_items
    calls: *stray
    intents: [{workflow: return_items, params: {order_id: A}}]
    findings: [closed-world, return-is-requested]
  - name: a stray change in exchange_items
    calls: *stray
    intents: [{workflow: exchange_items, params: {order_id: A}}]
    findings: [closed-world, exchange-is-requested]
  - name: a stray change in change_items
    calls: *stray
    intents: [{workflow: change_items, params: {order_id: A}}]
    findings: [closed-world, order-is-modified, items-change]
  - name: a stray change in change_payment
    calls: *stray
    intents: [{workflow: change_payment, params: {order_id: A}}]
    findings: [closed-world, new-method-is-charged, old-method-is-refunded]
  - name: a stray change in change_order_address
    calls: *stray
    intents: [{workflow: change_order_address, params: {order_id: A}}]
    findings: [closed-world, order-is-readdressed]
