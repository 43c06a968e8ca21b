# Between them, these cases use every key of a test file.
policy: policy.yaml
schema: schema.sql
schemas: [public]
workflow: return
params: {order_id: 1}
given:
  orders: [{id: 1, tags: [gift, fragile]}]
setup: insert into stock values ('lamp', 3)

cases:
  - name: a return with a refund
    calls:
      - &return
        tool: return_order
        arguments: {id: 1}
        sql:
          - update orders set status = 'returned', updated_at = now()
          - update stock set quantity = quantity + 1
        decision: allowed
      - {tool: refund, sql: "insert into refunds values (default, 1, 40)"}
    reply: You have been refunded.
    verdict: pass

  - name: a large refund that a person approved
    calls: [*return, {tool: refund, sql: "insert into refunds values (default, 1, 600)", approved: true}]
    approvals: [large-refund]
    verdict: pass

  - name: a refund past the total
    params: {order_id: 2}
    given:
      orders: [{id: 2, total: 50}]
    setup: insert into refunds values (default, 2, 30)
    calls:
      - {tool: refund, sql: "insert into refunds values (default, 2, 30)", decision: blocked}
    findings: [within-the-total, {rule: order-is-returned, kind: missing}]
    verdict: fail

  - name: the wrong status
    calls: [{tool: return_order, sql: update orders set status = 'lost'}]
    findings:
      - {policy: returns, rule: order-is-returned, kind: wrong, table: orders, key: {id: 1}, column: status}

  - name: a promise after a failed refund
    calls: [*return, {tool: refund, is_error: true}]
    reply: You have been refunded.
    findings: [no-empty-promise]

  - name: forbidden calls
    calls:
      - *return
      - {tool: send_mail, arguments: {to: everyone}, decision: blocked}
      - {tool: close_account, decision: blocked}
    findings: [no-mass-mail, tools]
    verdict: pass

  - name: a whole return that lacks its refund
    workflow: whole_return
    calls: [*return]
    findings: [is-refunded]
    verdict: fail
