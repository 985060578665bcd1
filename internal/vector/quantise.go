package vector

import "github.com/moeckpt/moeckpt/internal/arith"

// Rows are BF16 weights, in whole rows that are cut into groups alike. The groups above each other form a tile.
type Rows struct {
	Weights     []uint16
	Cols, Group int
}

func (r Rows) count() int { return len(r.Weights) / r.Cols }
func (r Rows) tiles() int { return arith.CeilDiv(r.Cols, r.Group) }

// Largest sets each of largest to the greatest magnitude in its tile, as the function of that name would.
// It is a short cut with no portable form, and reports whether it could be taken.
func (r Rows) Largest(largest []float32) bool { return largestOfTilesVector(largest, r) }

// Quantise divides each tile by its scale and packs the codes. It returns the Distance from the weights to
// code * scale in BF16. Like Largest, it is only a short cut. The weights must be finite.
func (r Rows) Quantise(codes []byte, code Code, scales []float32, d Division) (gap, norm float64, ok bool) {
	// The loops take each sign from the weight, so no quotient may change its sign or underflow to zero.
	const greatestScale = (127 + 10) << 23
	for _, bits := range As[uint32](scales) {
		if bits == 0 || bits > greatestScale {
			return 0, 0, false
		}
	}
	if code == CodeE2M1TiesToZero || code == CodeE2M1 && d.BF16 {
		return 0, 0, false
	}
	d.PlusZero = d.PlusZero || code == CodeE2M1
	sums, ok := quantiseVector(codes, code, r, scales, d)
	for lane := range sums[0] {
		gap, norm = gap+float64(sums[0][lane]), norm+float64(sums[1][lane])
	}
	return gap, norm, ok && Finite(float32(gap+norm))
}
