-- Every operation on one lease record, in its full form: a hash.

local FORMAT = '1'
-- The longest note, and the most that any other text of a record needs.
local MAX_NOTE, MAX_TEXT = 16384, 1024
-- `barred` is a string of claim ids. Each entry of `waiters` is a claim id and an inbox.
local ID, WAITER, MAX_BARRED = 32, 48, 64
-- How long a blank record stays: it covers a small step back of the clock, and late claims.
local LINGER_MS = '600000'
-- Tokens follow the clock, so that they still rise if a failover loses the latest ones. After an
-- advance they follow it this many times slower, to make the rest of their range last.
local SLOWER = 16

-- Runs a command in a form that changes nothing, and fails if this user may not run it. That is the
-- only way to find out on Redis 6.2.
local function check_allowed(command, ...)
  local answer = redis.pcall(command, ...)
  local text = type(answer) == 'table' and answer.err
  if text and not (text:find('WRONGTYPE') or text:find('not an integer') or text:find('number of arg')) then
    refuse(command, answer)
  end
end

local function whole(text)
  local number = text and text:find('^%d+$') and text + 0
  return number and number <= MAX_NUMBER and number
end

-- The fields that a compact record stands for, or nil and a reply. If the request may write, the
-- record becomes a hash.
local function expand(key, may_write)
  local value = redis.pcall('GET', key)
  if type(value) ~= 'string' then
    return nil, value.err:find('WRONGTYPE') and { 'bad', 'it is not a hash' } or refuse('GET', value)
  elseif #value > MAX_TEXT then
    return nil, { 'bad', 'it is a string of another kind' }
  end
  local format = whole(value:match('^lease(%d+) '))
  local id, ttl, owner, token, since, renewed = value:match('^lease2 (%x+) (%d+) (.+) (%d+) (%d+) (%d+)$')
  if format and format > 2 then
    return nil, { 'newer', format, 2 }
  elseif not (id and whole(token) and whole(since) and renewed + ttl <= MAX_NUMBER) then
    return nil, { 'bad', 'it is a string of another kind' }
  end
  local grant = table.concat({ id, token, since, renewed, ttl, owner }, ' ')
  if may_write then
    -- A script that fails halfway is not undone.
    check_allowed('HSET', key, 'grant', grant)
    call('DEL', key)
    call('HSET', key, 'format', FORMAT, 'floor', token, 'grant', grant)
  end
  return { FORMAT, token, grant }
end

-- The record at `key`, or nil and a reply. A `given_note` takes the place of the stored one, which is then
-- not read: Lua hashes every byte of each string that it makes, and a note can be long.
local function open(key, now, may_write, given_note)
  local fields, failure = redis.pcall('HMGET', key, 'format', 'floor', 'grant', 'revoked',
    given_note and 'format' or 'note', 'note_version', 'offset', 'waiters', 'barred', 'next:'), nil
  if fields.err and fields.err:find('WRONGTYPE') then
    fields, failure = expand(key, may_write)
  end
  if failure or fields.err then
    return nil, failure or refuse('HMGET', fields)
  end
  local format, floor, grant, revoked, note, note_version, offset, waiters, barred, first = unpack(fields)
  if not format and call('EXISTS', key) == 0 then
    floor = '0'
  elseif format ~= FORMAT then
    format = whole(format) or 0
    return nil, format > FORMAT + 0 and { 'newer', format, FORMAT + 0 } or { 'bad', 'it has no format number' }
  end

  local id, token, since, renewed, ttl, owner
  note = given_note or note or ''
  if #note > MAX_NOTE then
    return nil, { 'bad', 'its note is ' .. #note .. ' bytes long, and the limit is ' .. MAX_NOTE }
  elseif grant and #grant <= MAX_TEXT then
    id, token, since, renewed, ttl, owner = grant:match('^(%x+) (%d+) (%d+) (%d+) (%d+) (.+)')
  end
  local r = {
    key = key, floor = whole(floor), revoked = revoked, note = note,
    note_version = not note_version and 0 or whole(note_version), offset = not offset and 0 or whole(offset),
    waiters = waiters or '', barred = barred or '', has_queue = first and first ~= '',
    id = id, token = token, since = since, renewed = renewed, ttl = ttl, owner = owner,
    held = id and now < renewed + ttl,
  }
  if not (r.floor and r.note_version and r.offset) or #r.waiters % WAITER ~= 0 or #r.barred % ID ~= 0
    or grant and not (id and math.max(token, since, renewed + ttl) <= MAX_NUMBER) then
    return nil, { 'bad', 'a field is missing or malformed' }
  end
  return r
end

local function status(outcome, r, now)
  if not r.held then
    return { outcome, r.note_version, r.note }
  end
  return { outcome, r.note_version, r.note,
    r.owner, r.token + 0, r.since + 0, r.renewed + 0, r.ttl + 0, r.renewed + r.ttl - now, r.revoked and 1 or 0 }
end

local function restart(r, renewed)
  r.renewed = digits(renewed)
  call('HSET', r.key, 'format', FORMAT, 'floor', digits(r.floor),
    'grant', table.concat({ r.id, r.token, r.since, r.renewed, r.ttl, r.owner }, ' '))
end

-- Gives the name a new holder for the next `lasts` microseconds, and says whether a token was left.
local function give(r, request, id, ttl, owner, lasts)
  local now = request.now
  local token = math.max(r.floor + 1, request.floor + 1, now, r.offset + math.floor(now / SLOWER))
  if token > MAX_NUMBER then
    return false
  end
  if r.revoked then
    call('HDEL', r.key, 'revoked')
  end
  r.floor, r.held, r.revoked = token, true, false
  r.id, r.token, r.since, r.ttl, r.owner = id, digits(token), digits(now), ttl, owner
  restart(r, math.max(now + lasts - ttl, 0))
  call('PERSIST', r.key)
  return true
end

-- Grants a free name to the first waiter that is still connected, unless that is `claim`. The waiter
-- has a third of its TTL to repeat its claim, which restarts the expiry as any retry does.
local function hand_over(r, request, claim)
  local id, ends, ttl, owner = waiter_after(r.key, '', request.now, function(other, inbox)
    return other == claim or redis.pcall('PUBLISH', prefix .. inbox, other) ~= 0
  end)
  if id then
    leave(r.key, id)
    if id ~= claim then
      give(r, request, id, ttl, owner, math.min(ttl / 3, ends - request.now))
    end
  end
end

-- Only a record that says no more than the clock does may expire, and so be evicted.
local function set_lifetime(r, now)
  if r.held or r.note ~= '' or r.floor > now then
    call('PERSIST', r.key)
  else
    call('PEXPIRE', r.key, LINGER_MS)
  end
end

-- Runs the operation on the record at `key`. `item` is `lease2 ID`, and for a claim ` TTL OWNER` too.
local function apply(key, item, request)
  local now = request.now
  local needs_no_note = op == 'renew' or op == 'note' or op == 'revoke'
  local r, failure = open(key, now, not only_reads, needs_no_note and '' or request.written)
  if failure then
    return failure
  end
  local claim = item:sub(8, 7 + ID)
  local mine = r.held and r.id == claim

  if op == 'claim' then
    local ttl, owner = item:match('^(%d+) (.+)', 9 + ID)
    if r.barred:find(claim, 1, true) then
      return { 'barred' }
    elseif not r.held or mine and not r.revoked then
      if request.failure then
        return request.failure
      elseif r.floor < request.last_seen then
        return { 'vanished' }
      elseif not request.may_grant then
        return { 'warming', request.whole }
      elseif mine then
        restart(r, now)
      elseif r.has_queue and r.id ~= claim then
        hand_over(r, request, claim)
      end
      if not r.held then
        if not give(r, request, claim, ttl, owner, ttl) then
          return { 'exhausted' }
        elseif r.has_queue then
          leave(key, claim)
        end
      end
      if r.id == claim then
        return { 'granted', r.note_version, r.note, r.token + 0 }
      end
    end
    if request.inbox == '' then
      return status('held', r, now)
    end
    join(key, claim, table.concat({ digits(now + ttl), request.inbox, ttl, owner }, ' '), now)
    return status('queued', r, now)

  elseif op == 'renew' then
    if not mine or r.revoked then
      return { mine and 'revoked' or 'gone' }
    end
    restart(r, now)

  elseif op == 'release' then
    if request.unsettled and not r.barred:find(claim, 1, true) then
      call('HSET', key, 'format', FORMAT, 'floor', digits(r.floor),
        'barred', (r.barred .. claim):sub(-MAX_BARRED * ID))
    end
    if r.id == claim then
      call('HDEL', key, 'grant', 'revoked')
      r.held, r.revoked = false, false
    end
    if r.has_queue then
      leave(key, claim)
      if not r.held and request.may_grant then
        hand_over(r, request, claim)
      end
    end
    -- A client of 0.1.0 waits in `waiters`. Wake one whose connection is still there.
    local old, woken = r.waiters, r.held
    while old ~= '' and not woken do
      local receivers = redis.pcall('PUBLISH', prefix .. old:sub(ID + 1, WAITER), old:sub(1, ID))
      old, woken = old:sub(WAITER + 1), receivers ~= 0
    end
    if old ~= r.waiters then
      call('HSET', key, 'waiters', old)
    end
    set_lifetime(r, now)
    if request.is_indexed and not r.held and r.note == '' then
      redis.pcall('ZREM', INDEX, key)
    end

  elseif op == 'note' then
    if not mine then
      return { 'gone' }
    elseif tonumber(request.number) ~= r.note_version + 1 then
      -- This may be a retry, and WAIT covers the first try only after a write on this connection.
      call('HSET', key, 'note_version', digits(r.note_version))
      r, failure = open(key, now, true)
      return failure or { 'conflict', r.note_version, r.note }
    end
    call('HSET', key, 'note_version', request.number, 'note', request.text)
    -- A call writes the note of only one record, and the watches are sent it from here.
    request.written = request.text

  elseif op == 'revoke' then
    if not r.held or r.token + 0 ~= request.number + 0 then
      return { 'gone' }
    end
    call('HSET', key, 'revoked', 1)

  elseif op == 'advance' then
    r.floor = math.max(r.floor, tonumber(request.number))
    local offset = math.max(r.offset, r.floor - math.floor(now / SLOWER))
    call('HSET', key, 'format', FORMAT, 'floor', digits(r.floor), 'offset', digits(offset))
    set_lifetime(r, now)

  elseif op == 'preflight' then
    -- A server that cannot take writes has already refused to start this script.
    check_allowed('HSET', key, 'a', 'field', 'without a value')
    check_allowed('HDEL', key, '')
    check_allowed('EXISTS', key)
    check_allowed('PEXPIRE', key, 'never')
    check_allowed('PERSIST', prefix)

  else
    return status('ok', r, now)
  end
  return { 'ok' }
end

