package schemes

import (
	"math"

	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/tensor"
)

// Grid is the values that a code can have, before they are scaled.
type Grid struct {
	// Least is the smallest step. Steps grow with the magnitude, as those of a float with so many FractionBits.
	Least        float32
	FractionBits uint32
	// Top is the greatest value. The scales of honest encoders leave magnitudes up to Reach, which saturate.
	Top, Reach float32
	// Floor is the scale under which an encoder may give up on a group of tiny weights.
	Floor float32
}

var (
	e4m3 = Grid{Least: 0x1p-9, FractionBits: 3, Top: 448, Reach: 448}
	e2m1 = Grid{Least: 0.5, FractionBits: 1, Top: 6, Reach: 6}
)

func (g Grid) saturating(reach float32) Grid {
	g.Reach = reach
	return g
}

// coarsest returns the greatest scale that an honest encoder gives a group, by its greatest magnitude.
// Rounding up to a power of two doubles the least scale that fits.
func (g Grid) coarsest(largest float32) float32 { return max(2.5*largest/g.Top, g.Floor, 0x1p-16) }

// allowance returns how far rounding may move a value of some magnitude: half the step at that magnitude,
// or down to the top. Libraries also round to BF16 up to four times: the weight, the scale, the quotient
// and the product.
func (g Grid) allowance(magnitude float32) float32 {
	const slack = 4 * 0x1p-8
	bounded := min(magnitude, g.Reach*(1+slack))
	power := math.Float32frombits(math.Float32bits(min(bounded, g.Top)) & 0x7f800000)
	step := max(g.Least, power*math.Float32frombits((127-g.FractionBits)<<23))
	return max(step/2, bounded-g.Top) + bounded*slack
}

// Judge calls beyond for each of got's values that lies further from want's than rounding explains, and returns
// the error over all. Both are packed F32 blocks that begin at an index, and parts holds the cells that they
// touch. Each scale serves a tile.
func (f Formula) Judge(want, got tensor.Block, parts []tensor.Block, at, tile [2]int, beyond func(row, col int, gap float32)) (total Error) {
	grid, scales := f.steps(parts)
	for r := range want.Shape[0] {
		wants, gots := vector.As[float32](rowOf(want, r)), vector.As[float32](rowOf(got, r))
		own := scales[(at[0]%tile[0]+r)/tile[0]*parts[1].Shape[1]:]
		grid.judgeRow(wants, gots, own, at[1]%tile[1], tile, func(col int, gap float32) { beyond(at[0]+r, at[1]+col, gap) })
		gap, norm := vector.Distance(wants, gots)
		total.Add(Error{gap, norm})
	}
	return total
}

// judgeRow takes a run of a row that begins so far into a tile. Where the run holds all of a tile, a scale
// that is too large for it excuses no more than an honest one.
func (g Grid) judgeRow(want, got, scales []float32, skipped int, tile [2]int, beyond func(col int, gap float32)) {
	group := tile[1]
	abs := func(v float32) float32 { return math.Float32frombits(math.Float32bits(v) &^ (1 << 31)) }
	for start, n := 0, 0; start < len(want); n++ {
		end, scale := min(len(want), start+group-(skipped+start)%group), abs(scales[n])
		if tile[0] == 1 && end-start == group {
			var largest [1]float32
			vector.Largest(largest[:], want[start:end], group)
			scale = min(scale, g.coarsest(largest[0]))
		}
		for i := start; i < end; i++ {
			if gap := abs(want[i] - got[i]); gap != 0 && !(gap <= scale*g.allowance(abs(want[i])/scale)) {
				beyond(i, gap)
			}
		}
		start = end
	}
}
