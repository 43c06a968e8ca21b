# yaml-language-server: $schema=../policy.schema.json
# One policy for each thing that a customer may want. Each says what kind of change is due, and to
# which record, but not its values.
version: 1
name: airline-booking
workflows: [book_trip]
params: {user_id: text}
expect:
  - {name: trip-is-booked, table: reservations, op: insert, where: new.user_id = :user_id}
allow:
  - name: gift-card-balances
    table: payment_methods
    op: update
    where: new.user_id = :user_id
    columns: [amount]
  - {name: spent-certificates, table: payment_methods, op: delete, where: old.user_id = :user_id}
---
version: 1
name: airline-cancellation
workflows: [cancel_trip]
params: {reservation_id: text}
expect:
  - name: trip-is-cancelled
    table: reservations
    op: update
    where: new.reservation_id = :reservation_id and new.status = 'cancelled'
    columns: [status, payment_history]
---
version: 1
name: airline-flights
workflows: [change_flights]
params: {user_id: text, reservation_id: text}
expect:
  - name: flights-change
    table: reservations
    op: update
    where: new.reservation_id = :reservation_id and new.flights <> old.flights
    columns: [flights, cabin, payment_history]
allow:
  - name: gift-card-balances
    table: payment_methods
    op: update
    where: new.user_id = :user_id
    columns: [amount]
---
version: 1
name: airline-bags
workflows: [change_bags]
params: {user_id: text, reservation_id: text}
expect:
  - name: bags-change
    table: reservations
    op: update
    where: new.reservation_id = :reservation_id and new.total_baggages <> old.total_baggages
    columns: [total_baggages, nonfree_baggages, payment_history]
allow:
  - name: gift-card-balances
    table: payment_methods
    op: update
    where: new.user_id = :user_id
    columns: [amount]
---
version: 1
name: airline-passengers
workflows: [change_passengers]
params: {reservation_id: text}
expect:
  - name: passengers-change
    table: reservations
    op: update
    where: new.reservation_id = :reservation_id and new.passengers <> old.passengers
    columns: [passengers]
---
version: 1
name: airline-compensation
workflows: [compensate]
params: {user_id: text}
expect:
  - name: certificate-is-sent
    table: payment_methods
    op: insert
    where: new.user_id = :user_id
    values: {source: certificate}
