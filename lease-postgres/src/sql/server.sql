-- What the table knows of its server: whether that is new, and which standbys it has had.

-- It starts with the timeline, and changes whenever the table may have lost a grant: at a
-- promotion, at a restore from a dump, and at a restart of a server that does not sync.
CREATE OR REPLACE FUNCTION public.leasehold_term() RETURNS text LANGUAGE sql AS $$
    SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8) || '/' || 'public.leasehold'::regclass::oid::text
        || CASE current_setting('fsync') WHEN 'on' THEN ''
            ELSE '/' || public.leasehold_micros(pg_postmaster_start_time())::text END
$$;

-- The standbys that are attached. Without pg_read_all_stats, `received` is null. Each is known by
-- its connection, because another server can come to have its name and address.
CREATE OR REPLACE FUNCTION public.leasehold_standbys()
RETURNS TABLE (standby text, received pg_lsn) LANGUAGE sql AS $$
    SELECT concat(a.application_name, '@', host(a.client_addr), '#', w.pid, '/',
            public.leasehold_micros(a.backend_start)),
        w.write_lsn
    FROM pg_stat_get_wal_senders() AS w, pg_stat_get_activity(w.pid) AS a
    WHERE a.datid IS NULL AND a.application_name NOT IN ('pg_basebackup', 'pg_receivewal')
$$;

-- Brings the server's row up to date. A missing row means that the table was emptied.
CREATE OR REPLACE FUNCTION public.leasehold_update_server() RETURNS public.leasehold
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold;
    current_term text := public.leasehold_term();
BEGIN
    INSERT INTO public.leasehold (name) VALUES ('') ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT server FROM public.leasehold WHERE name = '' AND place = 0 FOR UPDATE;
    IF server.format > 1 THEN
        RAISE '%', server.format USING ERRCODE = 'LH002';
    END IF;
    server.renewed := public.leasehold_micros(clock_timestamp());
    IF server.term IS DISTINCT FROM current_term OR server.since IS NULL OR server.channel IS NULL THEN
        IF left(server.term, 8) <> left(current_term, 8) THEN
            server.standbys := NULL;
        END IF;
        server.since := server.renewed;
        server.channel := 'leasehold_' || replace(gen_random_uuid()::text, '-', '');
    END IF;
    PERFORM set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off';
    -- One standby that is gone has the effect of many, so the list does not grow.
    UPDATE public.leasehold
    SET term = current_term, since = server.since, renewed = server.renewed, channel = server.channel,
        standbys = (WITH attached AS (SELECT standby FROM public.leasehold_standbys())
            SELECT array_agg(standby) FROM (SELECT standby FROM attached UNION ALL
                (SELECT unnest(server.standbys) EXCEPT SELECT standby FROM attached LIMIT 1)) AS had)
    WHERE name = '' AND place = 0 RETURNING * INTO server;
    RETURN server;
END $$;

-- The server's row. Every request starts with this, and it seldom writes.
CREATE OR REPLACE FUNCTION public.leasehold_server() RETURNS public.leasehold
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold;
BEGIN
    SELECT * INTO server FROM public.leasehold WHERE name = '' AND place = 0;
    IF (server.term = public.leasehold_term() AND server.format = 1 AND server.since >= 0
        AND server.channel IS NOT NULL) IS NOT TRUE
    THEN
        RETURN public.leasehold_update_server();
    END IF;
    -- Once there is one standby, clients confirm the primary, and that records the others.
    IF server.standbys IS NULL THEN
        PERFORM FROM pg_stat_get_wal_senders();
        IF FOUND THEN
            IF EXISTS (SELECT FROM public.leasehold_standbys()) THEN
                RETURN public.leasehold_update_server();
            END IF;
        END IF;
    END IF;
    RETURN server;
END $$;

-- The first line of every reply.
CREATE OR REPLACE FUNCTION public.leasehold_header(server public.leasehold) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT concat_ws(' ', left(server.term, 8), public.leasehold_micros(pg_postmaster_start_time()),
        (server.standbys IS NOT NULL)::integer, server.channel)
$$;

-- Writes something for the standbys to receive, and says when and where in the log.
CREATE OR REPLACE FUNCTION public.leasehold_mark() RETURNS text [] LANGUAGE plpgsql
SET lock_timeout = '500ms' AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_update_server();
BEGIN
    RETURN ARRAY[public.leasehold_header(server), server.renewed::text,
        pg_current_wal_insert_lsn()::text];
END $$;

-- The standbys that have not received the log up to `mark`, each with the reason.
CREATE OR REPLACE FUNCTION public.leasehold_lagging(mark text) RETURNS text []
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_server();
BEGIN
    RETURN public.leasehold_header(server) || ARRAY(
        SELECT CASE WHEN NOT pg_has_role('pg_read_all_stats', 'USAGE') THEN 'hidden '
            WHEN s.standby IS NULL THEN 'gone ' ELSE 'behind ' END || had
        FROM unnest(server.standbys) AS had
        LEFT JOIN public.leasehold_standbys() AS s ON s.standby = had
        WHERE (s.received >= mark::pg_lsn) IS NOT TRUE);
END $$;

CREATE OR REPLACE FUNCTION public.leasehold_health(hold_off bigint) RETURNS text []
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    server public.leasehold := public.leasehold_server();
BEGIN
    RETURN ARRAY[public.leasehold_header(server), concat_ws(' ',
        greatest(0, server.since + hold_off - public.leasehold_micros(clock_timestamp())),
        (current_setting('fsync') = 'on' AND relpersistence = 'p')::integer,
        pg_has_role('pg_read_all_stats', 'USAGE')::integer)]
    FROM pg_class WHERE oid = 'public.leasehold'::regclass;
END $$;
