package schemes

import "math"

// Grid is the values that a code can have, before they are scaled.
type Grid struct {
	// least is the smallest step. Steps grow with the magnitude, as those of a float with so many fractionBits.
	least        float32
	fractionBits uint32
	// top is the greatest value. The scales of honest encoders leave magnitudes up to reach, which saturate.
	top, reach float32
	// floor is the scale under which an encoder may give up on a group of tiny weights.
	floor float32
}

var (
	e4m3 = Grid{least: 0x1p-9, fractionBits: 3, top: 448, reach: 448}
	e2m1 = Grid{least: 0.5, fractionBits: 1, top: 6, reach: 6}
)

func (g Grid) saturating(reach float32) Grid {
	g.reach = reach
	return g
}

// Coarsest returns the greatest scale that an honest encoder gives a group, by its greatest magnitude.
// Rounding up to a power of two doubles the least scale that fits.
func (g Grid) Coarsest(largest float32) float32 { return max(2.5*largest/g.top, g.floor, 0x1p-16) }

// Allowance returns how far rounding may move a value of some magnitude: half the step at that magnitude,
// or down to the top. Libraries also round to BF16 up to four times: the weight, the scale, the quotient
// and the product.
func (g Grid) Allowance(magnitude float32) float32 {
	const slack = 4 * 0x1p-8
	bounded := min(magnitude, g.reach*(1+slack))
	power := math.Float32frombits(math.Float32bits(min(bounded, g.top)) & 0x7f800000)
	step := max(g.least, power*math.Float32frombits((127-g.fractionBits)<<23))
	return max(step/2, bounded-g.top) + bounded*slack
}
