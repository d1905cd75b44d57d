-- The operations that write. The client sorts a batch by name, so rows are locked in one order.
--
-- The settings keep a plan that was made for an empty table from scanning a full one.

-- Runs each item in turn, and answers each with a line. `amounts` has a claim's TTL, a note's version,
-- or the token to revoke or advance past. `last_seen` has the token of the holder that last kept a
-- claim out, and `attempts` is set for a claim that will wait.
CREATE OR REPLACE FUNCTION public.leasehold_apply(
    kinds text [],
    names text [],
    ids text [],
    owners text [],
    amounts bigint [],
    last_seen bigint [],
    attempts bigint [],
    new_note bytea,
    own_listener bigint,
    is_watching boolean,
    hold_off bigint,
    confirmed_start bigint,
    confirmed_at bigint
) RETURNS text [] LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '500ms' AS $$
#variable_conflict use_variable
DECLARE
    is_watched boolean := public.leasehold_is_watched() OR is_watching;
    server public.leasehold := public.leasehold_server();
    answers text[];
    answer text;
    r public.leasehold;
    kind text;
    id uuid;
    now bigint;
    is_held boolean;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    FOR i IN 1 .. cardinality(kinds) LOOP
        kind := kinds[i];
        id := ids[i];
        LOOP
            SELECT * INTO r FROM public.leasehold WHERE name = names[i] AND place = 0 FOR UPDATE;
            EXIT WHEN FOUND OR kind IN ('release', 'note', 'revoke');
            INSERT INTO public.leasehold (name) VALUES (names[i]) ON CONFLICT DO NOTHING RETURNING * INTO r;
            IF FOUND THEN
                -- The record may be missing because the table has just been emptied.
                server := public.leasehold_server();
                EXIT;
            END IF;
        END LOOP;
        now := public.leasehold_micros(clock_timestamp());

        -- Each branch sets the answer. One that leaves this block has nothing to save or publish.
        <<change>>
        BEGIN
            IF (public.leasehold_is_valid(r) AND octet_length(r.note) <= 16384) IS NOT TRUE THEN
                answer := CASE WHEN r.name IS NULL THEN 'gone' ELSE public.leasehold_describe(r, now) END;
                EXIT change;
            END IF;
            is_held := r.claim IS NOT NULL AND r.renewed + r.ttl > now;

            IF kind = 'claim' THEN
                IF id = ANY (r.barred) THEN
                    answer := 'withdrawn';
                    EXIT change;
                ELSIF is_held AND (r.claim <> id OR r.revoked) THEN
                    answer := 'held ';
                    IF attempts[i] IS NOT NULL AND r.claim <> id THEN
                        PERFORM public.leasehold_enqueue(
                            r, id, owners[i], amounts[i], own_listener, attempts[i], now);
                        answer := 'queued ';
                    END IF;
                    r.note := '';
                    answer := answer || public.leasehold_describe(r, now);
                    EXIT change;
                ELSIF now < server.since + hold_off THEN
                    answer := 'wait ' || server.since + hold_off - now;
                    EXIT change;
                ELSIF is_held THEN
                    r.renewed := greatest(r.renewed, now);
                ELSE
                    -- A grant that has expired here may have been renewed on a promoted standby.
                    IF r.claim IS NOT NULL AND server.standbys IS NOT NULL THEN
                        answer := 'unconfirmed';
                        EXIT change WHEN (confirmed_at >= r.renewed + r.ttl AND confirmed_start
                            = public.leasehold_micros(pg_postmaster_start_time())) IS NOT TRUE;
                    END IF;
                    IF r.last_place IS NOT NULL THEN
                        DELETE FROM public.leasehold WHERE waiter = id;
                    END IF;
                    r.token := public.leasehold_next_token(r, now);
                    IF r.last_token < last_seen[i] OR r.token >> 53 <> 0 THEN
                        answer := CASE WHEN r.token >> 53 <> 0 THEN 'exhausted' ELSE 'free ' || r.last_token END;
                        EXIT change;
                    END IF;
                    r.last_token := r.token;
                    r.claim := id;
                    r.owner := owners[i];
                    r.ttl := amounts[i];
                    r.since := now;
                    r.renewed := now;
                    r.revoked := false;
                END IF;
                answer := concat_ws(' ', 'granted', r.token, r.note_version, encode(r.note, 'hex'));

            ELSIF kind IN ('release', 'withdraw') THEN
                answer := 'ok';
                IF kind = 'withdraw' AND (id = ANY (r.barred)) IS NOT TRUE THEN
                    UPDATE public.leasehold SET barred = (id || barred)[:64] WHERE name = r.name AND place = 0;
                END IF;
                IF r.last_place IS NOT NULL THEN
                    DELETE FROM public.leasehold WHERE waiter = id;
                END IF;
                EXIT change WHEN r.claim IS DISTINCT FROM id;
                r.claim := NULL;
                r.revoked := false;
                IF r.last_place IS NOT NULL AND now >= server.since + hold_off THEN
                    IF is_watched THEN
                        PERFORM public.leasehold_publish(server.channel, public.leasehold_describe(r, now));
                    END IF;
                    r := public.leasehold_hand_over(r, own_listener, now);
                END IF;

            ELSIF kind = 'note' THEN
                answer := 'gone';
                EXIT change WHEN NOT is_held OR r.claim <> id;
                IF r.note_version + 1 <> amounts[i] THEN
                    answer := 'conflict ' || public.leasehold_describe(r, now);
                    EXIT change;
                END IF;
                r.note := new_note;
                r.note_version := amounts[i];
                answer := 'ok';

            ELSIF kind = 'revoke' THEN
                answer := 'gone';
                EXIT change WHEN NOT is_held OR r.token <> amounts[i];
                r.revoked := true;
                answer := 'ok';

            ELSIF kind = 'advance' THEN
                UPDATE public.leasehold SET last_token = greatest(last_token, amounts[i]),
                    token_offset = greatest(token_offset, CASE WHEN amounts[i] > now THEN amounts[i] - now / 16 END)
                WHERE name = r.name AND place = 0;
                answer := 'ok';
                EXIT change;

            ELSE
                -- A preflight uses every permission, and changes nothing.
                INSERT INTO public.leasehold (name) VALUES (r.name) ON CONFLICT DO NOTHING;
                UPDATE public.leasehold SET last_token = last_token WHERE name = r.name AND place = 0;
                DELETE FROM public.leasehold WHERE false;
                answer := 'ok';
                EXIT change;
            END IF;

            UPDATE public.leasehold
            SET last_token = r.last_token, claim = r.claim, owner = r.owner, token = r.token, ttl = r.ttl,
                since = r.since, renewed = r.renewed, revoked = r.revoked, last_place = r.last_place,
                note_version = r.note_version, note = CASE kind WHEN 'note' THEN new_note ELSE note END
            WHERE name = r.name AND place = 0;
            IF is_watched THEN
                PERFORM public.leasehold_publish(server.channel, public.leasehold_describe(r, now));
            END IF;
        END;
        answers[i] := answer;
    END LOOP;
    RETURN public.leasehold_header(server) || answers;
END $$;

-- Renews a whole batch in two statements. If every item was renewed, the reply has no lines for them.
CREATE OR REPLACE FUNCTION public.leasehold_renew(names text [], ids text []) RETURNS text []
LANGUAGE plpgsql
SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '500ms' AS $$
#variable_conflict use_variable
DECLARE
    header text := public.leasehold_header(server) FROM public.leasehold_server() AS server;
    locked tid[];
    now bigint;
    updated integer;
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    SELECT array_agg(own.ctid) INTO locked
    FROM unnest(names, ids) AS item (name, id), LATERAL (
        SELECT r.ctid FROM public.leasehold AS r
        WHERE r.name = item.name AND r.place = 0 AND r.claim = item.id::uuid AND NOT r.revoked
            AND public.leasehold_is_valid(r)
        FOR UPDATE) AS own;
    now := public.leasehold_micros(clock_timestamp());
    UPDATE public.leasehold SET renewed = greatest(renewed, now)
    WHERE ctid = ANY (locked) AND renewed > now - ttl;
    GET DIAGNOSTICS updated = ROW_COUNT;
    IF updated = cardinality(names) THEN
        RETURN ARRAY[header];
    END IF;
    RETURN header || ARRAY(
        SELECT coalesce((
            SELECT CASE WHEN NOT public.leasehold_is_valid(r) THEN public.leasehold_describe(r, now)
                WHEN r.claim IS DISTINCT FROM item.id::uuid OR r.renewed + r.ttl <= now THEN 'gone'
                WHEN r.revoked THEN 'revoked'
                WHEN r.renewed >= now THEN 'ok' END
            FROM public.leasehold AS r WHERE r.name = item.name AND r.place = 0), 'gone')
        FROM unnest(names, ids) WITH ORDINALITY AS item (name, id, position) ORDER BY position);
END $$;
