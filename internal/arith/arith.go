// Package arith rounds whole numbers that are not negative.
package arith

// CeilDiv divides, rounding up.
func CeilDiv[N int | int64](a, b N) N { return (a + b - 1) / b }

// RoundUp returns the least multiple of step that is at least n.
func RoundUp[N int | int64](n, step N) N { return CeilDiv(n, step) * step }
