-- 2,500 subscriptions on the legacy plan, and 1,500 on the standard one.
CREATE TABLE subscriptions (
    id int PRIMARY KEY,
    plan text NOT NULL,
    monthly_cents int NOT NULL
);
INSERT INTO subscriptions
SELECT id, CASE WHEN id <= 2500 THEN 'legacy' ELSE 'standard' END, 1000
FROM generate_series(1, 4000) AS id;
