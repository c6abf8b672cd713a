-- For wrk with one thread. Its arguments: the right body, the milliseconds before each request, the most requests.
local threads = {}
right, refused, wrong = 0, 0, 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  expected, pause, left = args[1], tonumber(args[2]), tonumber(args[3])
end

function delay()
  left = left - 1
  return left >= 0 and pause or 3600000
end

function response(status, headers, body)
  if status == 200 and body == expected then
    right = right + 1
  elseif status == 503 then
    refused = refused + 1
  else
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local thread, errors = threads[1], summary.errors
  local broken = errors.connect + errors.read + errors.write
  print(thread:get("right"), thread:get("refused"), thread:get("wrong") + broken, errors.timeout,
    summary.duration / 1e6, latency:percentile(99) / 1e6)
end
