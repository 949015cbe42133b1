-- People, and what they've ordered.
CREATE TABLE people (
    id integer PRIMARY KEY,
    name varchar(80) NOT NULL DEFAULT '',
    kind text CHECK (kind IN ('guest', 'member (paid)'))
);

INSERT INTO people (id, name) VALUES (1, 'O''Brien');
INSERT INTO people (id, name) VALUES (2, 'D''Arcy ''the elder''');

CREATE PROCEDURE rename_person(wanted integer, "new ""name""" text)
BEGIN
    IF (SELECT count(*) FROM people WHERE id = wanted) = 0 THEN
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'There''s no such person';
    ELSE
        UPDATE people SET name = replace(name, '''', '') WHERE id = wanted;
    END IF;
    COMMIT;
END;

SELECT name, coalesce(sum(o.total), 0) AS spent
FROM people
LEFT JOIN (
    SELECT person, total FROM orders WHERE note NOT LIKE '%(void)%'
) AS o ON o.person = people.id
GROUP BY name;
