-- The small bank on which every incident plays out.
CREATE TABLE accounts (
    id int PRIMARY KEY,
    balance int NOT NULL
);
INSERT INTO accounts (id, balance) VALUES (1, 500), (2, 0);

-- Transfer 1001 is on file already, which is what trips the first incident.
CREATE TABLE transfers (
    id int PRIMARY KEY,
    source int,
    target int,
    amount int
);
INSERT INTO transfers (id, source, target, amount) VALUES (1001, 2, 1, 50);

CREATE TABLE orders (
    id int PRIMARY KEY,
    region text,
    total int
);
INSERT INTO orders (id, region, total) VALUES (1, 'north', 30), (2, 'north', 12), (3, 'south', 7);

CREATE TABLE credits (
    id serial PRIMARY KEY,
    account int,
    amount int
);
