-- Waiters and watches. NOTIFY takes a lock on the whole server, so it is sent only to a listener.

-- A watching session holds the table's advisory lock 2. A new one then takes lock 1 for a moment,
-- which waits for the writers that did not see it.
CREATE OR REPLACE FUNCTION public.leasehold_is_watched() RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE
        WHEN pg_advisory_xact_lock_shared('public.leasehold'::regclass::integer, 1) IS NULL THEN NULL
        WHEN pg_try_advisory_lock('public.leasehold'::regclass::integer, 2)
            THEN NOT pg_advisory_unlock('public.leasehold'::regclass::integer, 2)
        ELSE true
    END
$$;

-- A payload must be under 8,000 bytes, and differ from the others of its transaction. A line is
-- plain ASCII, and is cut as bytes because cutting text has to walk every character.
CREATE OR REPLACE FUNCTION public.leasehold_publish(channel text, line text) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    bytes bytea := convert_to(line, 'SQL_ASCII');
BEGIN
    FOR start IN 1 .. length(bytes) BY 7000 LOOP
        PERFORM pg_notify(channel, concat_ws(' ', gen_random_uuid(),
            (start + 7000 > length(bytes))::integer, convert_from(substr(bytes, start, 7000), 'UTF8')));
    END LOOP;
END $$;

-- Gives a claim the last place in the queue, or renews the place that it has. The caller has locked
-- the record, which guards its waiters too.
CREATE OR REPLACE FUNCTION public.leasehold_enqueue(
    r public.leasehold,
    id uuid,
    label text,
    lasts bigint,
    own_listener bigint,
    own_attempt bigint,
    now bigint
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    UPDATE public.leasehold
    SET renewed = greatest(renewed, now), listener = own_listener, attempt = own_attempt
    WHERE waiter = id;
    IF NOT FOUND THEN
        r.last_place := greatest(r.last_place + 1, now);
        INSERT INTO public.leasehold (name, place, waiter, owner, ttl, since, renewed, listener, attempt)
        VALUES (r.name, r.last_place, id, label, lasts, now, now, own_listener, own_attempt);
        UPDATE public.leasehold SET last_place = r.last_place WHERE name = r.name AND place = 0;
    END IF;
END $$;

-- Grants a free record to its first live waiter, and returns it for the caller to save. The grant
-- runs from the waiter's last claim, as the waiter's own deadline does.
CREATE OR REPLACE FUNCTION public.leasehold_hand_over(
    r public.leasehold, own_listener bigint, now bigint
) RETURNS public.leasehold LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    head public.leasehold;
BEGIN
    LOOP
        DELETE FROM public.leasehold WHERE ctid = (SELECT ctid FROM public.leasehold
            WHERE name = r.name AND place > 0 ORDER BY place LIMIT 1)
        RETURNING * INTO head;
        IF NOT FOUND THEN
            r.last_place := NULL;
            RETURN r;
        END IF;
        CONTINUE WHEN (head.ttl::numeric + head.renewed > now AND head.ttl <= 86400e6
            AND head.waiter IS NOT NULL AND head.owner IS NOT NULL) IS NOT TRUE;
        -- A listening session holds the advisory lock with its number, until it ends.
        EXIT WHEN head.listener IS NULL OR head.listener = own_listener
            OR NOT pg_try_advisory_xact_lock_shared(head.listener);
    END LOOP;
    r.token := public.leasehold_next_token(r, now);
    IF r.token >> 53 = 0 THEN
        r.last_token := r.token;
        r.claim := head.waiter;
        r.owner := head.owner;
        r.ttl := head.ttl;
        r.since := now;
        r.renewed := head.renewed;
    END IF;
    -- A waiter that is not sent its grant claims again, and so gets the long note or the error.
    IF head.listener IS NOT NULL THEN
        PERFORM pg_notify('leasehold_' || head.listener, concat_ws(' ',
            replace(head.waiter::text, '-', ''), head.attempt,
            CASE WHEN r.claim IS NOT NULL AND octet_length(r.note) < 3500
                THEN concat_ws(' ', 'granted', r.token, r.note_version, encode(r.note, 'hex')) END));
    END IF;
    RETURN r;
END $$;
