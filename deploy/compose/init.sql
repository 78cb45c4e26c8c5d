-- A role for the agent, and something for it to work on.
\set password `printenv AGENT_PASSWORD`
CREATE ROLE agent LOGIN PASSWORD :'password';

CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL CHECK (balance >= 0));
INSERT INTO accounts VALUES (1, 500), (2, 0);
GRANT SELECT, INSERT, UPDATE, DELETE ON accounts TO agent;

-- A person's role, for the console. It reads and undoes what the agent can, and can pause it.
\set password `printenv ONCALL_PASSWORD`
CREATE ROLE oncall LOGIN CREATEROLE PASSWORD :'password';
GRANT agent TO oncall WITH ADMIN OPTION;
