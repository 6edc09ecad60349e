-- wrk's script. Its arguments: a file whose lines are an answer and a request's body, and a tolerance.

local threads = {}
local requests, answers, tolerance, sent = {}, {}, 0, 0
right = 0

function setup(thread)
  threads[#threads + 1] = thread
end

function init(arguments)
  tolerance = tonumber(arguments[2])
  for line in io.lines(arguments[1]) do
    local answer, body = line:match("^(%S+) (.*)$")
    answers[tostring(#requests)] = tonumber(answer)
    requests[#requests + 1] = wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body)
  end
end

function request()
  sent = sent % #requests + 1
  return requests[sent]
end

function response(status, headers, body)
  local expected, found = answers[body:match('"id":"(%d+)"')], tonumber(body:match('"data":%[([^%]]+)') or "")
  if status == 200 and expected and found and math.abs(found - expected) <= tolerance then
    right = right + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "right": %d, "failed": %d, "microseconds": %d, "p50": %d, "p99": %d}',
    summary.requests, threads[1]:get("right"), errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration, latency:percentile(50), latency:percentile(99)))
end
