package outcome

import (
	"fmt"
	"math"
)

// Measure is a relative error. It is NaN if either side was not finite.
type Measure float64

// Finite reports whether m is neither NaN nor infinite.
func (m Measure) Finite() bool { return !math.IsNaN(float64(m)) && !math.IsInf(float64(m), 0) }

// Within is false for NaN.
func (m Measure) Within(tolerance float64) bool { return float64(m) <= tolerance }

// String writes two digits.
func (m Measure) String() string {
	if m == 0 {
		return "0"
	}
	return fmt.Sprintf("%.1e", float64(m))
}

// Exceeds is the message for an error that is too large.
func Exceeds(err Measure, tolerance float64) string {
	return fmt.Sprintf("error %v, tolerance %v", err, Measure(tolerance))
}

// Distance is the squared L2 norms of a difference and of its reference.
type Distance struct{ Gap, Norm float64 }

// Add extends d by more elements.
func (d *Distance) Add(other Distance) { d.Gap, d.Norm = d.Gap+other.Gap, d.Norm+other.Norm }

// Relative returns the relative L2 error. It is 0 or 1 where the reference is all zeros.
func (d Distance) Relative() Measure {
	switch {
	case !Measure(d.Gap + d.Norm).Finite():
		return Measure(math.NaN())
	case d.Norm == 0:
		return Measure(min(math.Ceil(d.Gap), 1))
	}
	return Measure(math.Sqrt(d.Gap / d.Norm))
}
