-- The first query names a column that does not exist. The second is right, but it arrives in a
-- transaction that the first has aborted.
BEGIN;
SELECT area, sum(total) FROM orders GROUP BY 1 ORDER BY 1;
SELECT region, sum(total) FROM orders GROUP BY 1 ORDER BY 1;
