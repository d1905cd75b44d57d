-- Runs the operation on the records that are left, and tells the watches.

time = time or call('TIME')
local now = time[1] * 1000000 + time[2]
if op == 'index' then
  return { 0, 0, 1, use_index(KEYS[1], now, unpack(ARGV, 3, 6)) }
end
local request = { now = now, floor = last_token }
if op == 'claim' then
  request.whole, request.failure, request.may_grant = whole_time, bad_marker, may_grant
  request.last_seen, request.inbox = ARGV[count + 6] + 0, ARGV[count + 7]
elseif op == 'release' then
  request.unsettled, request.may_grant = ARGV[count + 3] == '1', ARGV[count + 4] == '1'
  request.is_indexed = ARGV[count + 5] == '1'
else
  request.number, request.text = ARGV[count + 3], ARGV[count + 4]
end
for _, i in ipairs(rest) do
  local answer = apply(KEYS[i], ARGV[i], request)
  if op == 'list' then
    -- A free name with no note has three fields.
    local is_blank = answer[1] == 'ok' and #answer == 3 and answer[3] == ''
    call(unpack(is_blank and { 'ZREM', INDEX, KEYS[i] } or { 'ZADD', INDEX, 0, KEYS[i] }))
  end
  reply[#reply + 1], reply[#reply + 2] = i, answer
end

-- A change is published as the key and the reply to a read, in the protocol's own encoding.
op, only_reads = 'read', true
for i = 1, is_watched and count or 0 do
  local fields = { KEYS[i], unpack(apply(KEYS[i], '', request)) }
  -- The fourth field is the note. It is joined last, so that a long one is copied and hashed only once.
  local before, note, after = '*' .. #fields, '', ''
  for n, field in ipairs(fields) do
    local is_text = type(field) == 'string'
    local head = is_text and '\r\n$' .. #field .. '\r\n' or '\r\n:'
    field = is_text and field or digits(field)
    if n < 4 then
      before = before .. head .. field
    elseif n == 4 then
      before, note = before .. head, field
    else
      after = after .. head .. field
    end
  end
  local message = before .. note .. after .. '\r\n'
  -- Channels span the server's databases. No name has a line break.
  redis.pcall('PUBLISH', KEYS[i] .. '\n' .. db, message)
  redis.pcall('PUBLISH', prefix .. '\n' .. db, message)
end
return reply
