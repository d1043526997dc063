-- Integer arithmetic that stays exact in Lua's doubles.
local integer_math = {}

-- Returns floor(a * b / divisor) and the remainder. No argument is negative, and divisor < 2^52.
function integer_math.multiply_divide(a, b, divisor)
  local product = a * b
  if product < 2 ^ 52 then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  -- Binary long multiplication by the smaller factor, with each term reduced modulo the divisor.
  if a < b then
    a, b = b, a
  end
  local term_remainder = math.fmod(a, divisor)
  local term_quotient, quotient, remainder = (a - term_remainder) / divisor, 0, 0
  while b > 0 do
    if b % 2 == 1 then
      quotient, remainder = quotient + term_quotient, remainder + term_remainder
      if remainder >= divisor then
        quotient, remainder = quotient + 1, remainder - divisor
      end
    end
    b, term_quotient, term_remainder = math.floor(b / 2), term_quotient * 2, term_remainder * 2
    if term_remainder >= divisor then
      term_quotient, term_remainder = term_quotient + 1, term_remainder - divisor
    end
  end
  return quotient, remainder
end

return integer_math
