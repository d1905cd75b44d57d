-- The operations that only read.

CREATE OR REPLACE FUNCTION public.leasehold_read(wanted text, with_note boolean) RETURNS text []
LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '500ms' AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_server();
    now bigint := public.leasehold_micros(clock_timestamp());
    r public.leasehold;
BEGIN
    SELECT * INTO r FROM public.leasehold WHERE name = wanted AND place = 0;
    -- A renewal that was just in time may be about to commit.
    IF r.claim IS NOT NULL AND r.renewed::numeric + r.ttl <= now THEN
        SELECT * INTO r FROM public.leasehold WHERE name = wanted AND place = 0 FOR SHARE;
    END IF;
    IF NOT FOUND THEN
        RETURN ARRAY[public.leasehold_header(server)];
    ELSIF NOT with_note THEN
        r.note := '';
    END IF;
    RETURN ARRAY[public.leasehold_header(server), public.leasehold_describe(r, now)];
END $$;

-- Looks at the next 1,000 records with a prefix, and describes those that are in use. The line before
-- them is the name to go on from, and is empty on the last page.
CREATE OR REPLACE FUNCTION public.leasehold_list(prefix text, after text) RETURNS text []
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_server();
    now bigint := public.leasehold_micros(clock_timestamp());
    lines text[] := ARRAY[public.leasehold_header(server), ''];
    looked_at integer := 0;
    bytes bigint := 0;
    r public.leasehold;
BEGIN
    FOR r IN SELECT * FROM public.leasehold WHERE name >= prefix AND name > after AND place = 0
        ORDER BY name LIMIT 1000
    LOOP
        EXIT WHEN NOT starts_with(r.name, prefix);
        IF r.claim IS NOT NULL OR r.note <> '' OR NOT public.leasehold_is_valid(r) THEN
            lines := lines || public.leasehold_describe(r, now);
        END IF;
        looked_at := looked_at + 1;
        bytes := bytes + octet_length(r.note);
        IF looked_at = 1000 OR bytes > 1000000 THEN
            lines[2] := r.name;
            EXIT;
        END IF;
    END LOOP;
    RETURN lines;
END $$;

-- Which of these records another transaction has locked.
CREATE OR REPLACE FUNCTION public.leasehold_locked(names text []) RETURNS text []
LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_server();
BEGIN
    RETURN public.leasehold_header(server) || ARRAY(
        SELECT name FROM public.leasehold WHERE name = ANY (names) AND place = 0
        EXCEPT SELECT name FROM (SELECT name FROM public.leasehold
            WHERE name = ANY (names) AND place = 0 FOR UPDATE SKIP LOCKED) AS free);
END $$;
