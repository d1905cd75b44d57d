-- The table. Times are microseconds since 1970, on the server's clock.
--
-- A lease is the row with its name and place 0, and its waiters are the rows with higher places.
-- The row with the empty name describes the server.

CREATE TABLE IF NOT EXISTS public.leasehold (
    name text COLLATE "C" NOT NULL,
    place bigint NOT NULL DEFAULT 0,
    format integer NOT NULL DEFAULT 1,
    last_token bigint NOT NULL DEFAULT 0,
    token_offset bigint,
    claim uuid,
    owner text,
    token bigint,
    ttl bigint,
    since bigint,
    renewed bigint,
    revoked boolean NOT NULL DEFAULT false,
    note bytea NOT NULL DEFAULT '',
    note_version bigint NOT NULL DEFAULT 0,
    barred uuid [],
    last_place bigint,
    waiter uuid,
    listener bigint,
    attempt bigint,
    term text,
    channel text,
    standbys text [],
    PRIMARY KEY (name, place)
) WITH (fillfactor = 70);

DO $$
#variable_conflict use_variable
DECLARE
    found_format integer := (SELECT format FROM public.leasehold WHERE name = '' AND place = 0);
BEGIN
    IF found_format > 1 THEN
        RAISE '%', found_format USING ERRCODE = 'LH002';
    END IF;
    -- Even with IF NOT EXISTS, this would lock the table against renewals.
    IF to_regclass('public.leasehold_waiters') IS NULL THEN
        CREATE UNIQUE INDEX leasehold_waiters ON public.leasehold (waiter) WHERE waiter IS NOT null;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION public.leasehold_micros(moment timestamptz) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT (date_part('epoch', moment) * 1e6)::bigint $$;

-- The bounds keep every sum of two fields from overflowing.
CREATE OR REPLACE FUNCTION public.leasehold_is_valid(r public.leasehold) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT r.format = 1
        AND (r.last_token | r.note_version | coalesce(r.token_offset, 0)
            | coalesce(r.last_place, 0)) >> 53 = 0
        AND (r.claim IS NULL OR r.owner IS NOT NULL
            AND ((r.token | r.ttl | r.since | r.renewed) >> 53 = 0) IS TRUE)
$$;

-- The time keeps tokens rising when a record is lost. After an advance past the time, the offset
-- does that, at a sixteenth of the pace so that the tokens last.
CREATE OR REPLACE FUNCTION public.leasehold_next_token(r public.leasehold, now bigint)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(r.last_token + 1, least(now, 8725724278030336), r.token_offset + now / 16)
$$;

-- A record as the client reads it. Text is in hex, so that it is only ever one word.
CREATE OR REPLACE FUNCTION public.leasehold_describe(r public.leasehold, now bigint)
RETURNS text LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    label text := encode(convert_to(r.name, 'UTF8'), 'hex');
BEGIN
    IF NOT public.leasehold_is_valid(r) OR octet_length(r.note) > 16384 THEN
        RETURN concat_ws(' ', 'bad', label, r.format);
    END IF;
    RETURN concat_ws(' ', 'status', label, r.note_version, encode(r.note, 'hex'),
        CASE WHEN r.claim IS NOT NULL AND r.renewed + r.ttl > now THEN
            concat_ws(' ', encode(convert_to(left(r.owner, 200), 'UTF8'), 'hex'), r.token, r.ttl,
                r.since, r.renewed, r.renewed + r.ttl - now, r.revoked::integer)
        END);
END $$;
