-- ARGV: '-'. Shortens the leases of dead holders, as acquire.lua would.

if stored[1] then
  bypass_oom_check()
  refresh_state(true)
  save_state()
end
return 0
