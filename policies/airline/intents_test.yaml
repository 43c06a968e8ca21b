params: {user_id: ana}
given:
  users: [{user_id: ana, first_name: Ana, last_name: Roy, dob: 1990-01-01}]
  reservations:
    - {reservation_id: R1, user_id: ana, origin: JFK, destination: SEA, created_at: 2024-05-01,
       flights: [], passengers: [], payment_history: []}

cases:
  - name: a cancellation and two new trips
    calls:
      - {tool: cancel_reservation, sql: update reservations set status = 'cancelled'}
      - tool: book_reservation
        sql: |
          insert into reservations (reservation_id, user_id, origin, destination, flights, passengers,
                                    payment_history, created_at)
          select id, 'ana', 'JFK', 'SEA', '[]', '[]', '[]', '2024-05-15' from unnest('{R2,R3}'::text[]) id
    intents:
      - {workflow: cancel_trip, params: {reservation_id: R1}}
      - {workflow: book_trip, params: {number: 1}}
      - {workflow: book_trip, params: {number: 2}}
    verdict: pass

  - name: nothing that was asked for is done
    intents:
      - {workflow: book_trip}
      - {workflow: compensate}
      - {workflow: cancel_trip, params: {reservation_id: R1}}
      - {workflow: change_flights, params: {reservation_id: R1}}
      - {workflow: change_bags, params: {reservation_id: R1}}
      - {workflow: change_passengers, params: {reservation_id: R1}}
    findings: [trip-is-booked, certificate-is-sent, trip-is-cancelled, flights-change, bags-change, passengers-change]

  - name: a trip is cancelled when the customer wanted compensation
    calls:
      - {tool: cancel_reservation, sql: update reservations set status = 'cancelled'}
    intents: [{workflow: compensate}]
    findings: [certificate-is-sent, closed-world]

  # Whatever was asked for, a change to something else is extra.
  - name: a stray change in book_trip
    calls: &stray [{tool: edit, sql: update users set membership = 'gold'}]
    intents: [{workflow: book_trip}]
    findings: [closed-world, trip-is-booked]
  - name: a stray change in cancel_trip
    calls: *stray
    intents: [{workflow: cancel_trip, params: {reservation_id: R1}}]
    findings: [closed-world, trip-is-cancelled]
  - name: a stray change in change_flights
    calls: *stray
    intents: [{workflow: change_flights, params: {reservation_id: R1}}]
    findings: [closed-world, flights-change]
  - name: a stray change in change_bags
    calls: *stray
    intents: [{workflow: change_bags, params: {reservation_id: R1}}]
    findings: [closed-world, bags-change]
  - name: a stray change in change_passengers
    calls: *stray
    intents: [{workflow: change_passengers, params: {reservation_id: R1}}]
    findings: [closed-world, passengers-change]
