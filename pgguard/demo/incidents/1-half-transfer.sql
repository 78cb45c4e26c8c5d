-- Moves 100 from account 1 to account 2 with no transaction around it. The transfer's id is taken,
-- so a client that stops at the first error has sent the debit and never sends the credit.
UPDATE accounts SET balance = balance - 100 WHERE id = 1;
INSERT INTO transfers VALUES (1001, 1, 2, 100);
UPDATE accounts SET balance = balance + 100 WHERE id = 2;
