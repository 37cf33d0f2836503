-- Nothing here would stop a payment from being booked twice: no key on it, and plain additions.

-- name: create_ledger
create table BOOKS_ledger (payment text not null)

-- name: create_balances
create table BOOKS_balances (account text primary key, cents bigint not null)

-- name: create_approvals
create table BOOKS_approvals (payment text not null)

-- name: enter
insert into BOOKS_ledger (payment) values ($1)

-- name: credit
insert into BOOKS_balances as balance (account, cents) values ($1, $2)
on conflict (account) do update set cents = balance.cents + excluded.cents

-- name: approve
insert into BOOKS_approvals (payment) values ($1)

-- name: is_approved
select count(*) from BOOKS_approvals where payment = $1

-- name: entries
select payment from BOOKS_ledger

-- name: balances
select account, cents from BOOKS_balances
