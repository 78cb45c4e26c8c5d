-- Gives each account a credit of 25. Meant to run once, as one transaction: nothing in it stops a
-- second run from paying again.
INSERT INTO credits (account, amount) SELECT id, 25 FROM accounts;
UPDATE accounts SET balance = balance + 25 WHERE id IN (1, 2);
