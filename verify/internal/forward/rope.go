package forward

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/model"
)

// CheckRopes refuses a kind of scaling that the forward pass does not have.
func CheckRopes(spec *model.Spec) error {
	return cmp.Or(lists.Map(spec.Layers, func(_ int, l model.Layer) error { return checkRope(l.Attention.Rope) })...)
}

func checkRope(rope model.Rope) error {
	if kind := rope.Scaling.Kind; !slices.Contains([]string{"", "linear", "yarn", "llama3"}, kind) {
		return fmt.Errorf("its rope_type is %q; the forward pass has default, linear, yarn and llama3", kind)
	}
	return nil
}

// ropeTables returns the cosine and sine of each position's angle for each pair of channels.
func ropeTables(rope model.Rope, length int) (cos, sin table) {
	pairs := rope.Dim / 2
	cos, sin = table{Values: make([]float32, length*pairs), Cols: pairs}, table{Values: make([]float32, length*pairs), Cols: pairs}
	amplitude := ropeAmplitude(rope.Scaling)
	for pair := range pairs {
		// The frameworks hold frequencies and angles in float32, which shows at late positions.
		frequency := float32(ropeFrequency(rope, pair))
		for position := range length {
			s, c := math.Sincos(float64(frequency * float32(position)))
			cos.Row(position)[pair], sin.Row(position)[pair] = float32(c*amplitude), float32(s*amplitude)
		}
	}
	return cos, sin
}

func ropeFrequency(rope model.Rope, pair int) float64 {
	frequency := math.Pow(rope.Theta, -2*float64(pair)/float64(rope.Dim))
	// stretch runs from 0 for a pair that keeps its frequency to 1 for one that is slowed by the whole factor.
	var stretch float64
	switch s := rope.Scaling; s.Kind {
	case "":
		return frequency
	case "linear":
		stretch = 1
	case "llama3":
		turns := float64(s.OriginalPositions) * frequency / (2 * math.Pi)
		stretch = 1 - ramp(turns, s.LowFreqFactor, s.HighFreqFactor)
	case "yarn":
		low, high := yarnPair(rope, s.BetaFast), yarnPair(rope, s.BetaSlow)
		if s.Truncate {
			low, high = math.Floor(low), math.Ceil(high)
		}
		stretch = ramp(float64(pair), max(low, 0), min(high, float64(rope.Dim-1)))
	}
	return frequency * (1 - stretch + stretch/rope.Scaling.Factor)
}

// yarnPair returns the pair of channels that turns so many times over the original context.
func yarnPair(rope model.Rope, turns float64) float64 {
	return float64(rope.Dim) * math.Log(float64(rope.Scaling.OriginalPositions)/(2*math.Pi*turns)) / (2 * math.Log(rope.Theta))
}

// ramp rises from 0 at low to 1 at high.
func ramp(x, low, high float64) float64 {
	if low == high {
		high += 0.001
	}
	return min(max((x-low)/(high-low), 0), 1)
}

func ropeAmplitude(s model.RopeScaling) float64 {
	switch {
	case s.Kind != "yarn":
		return 1
	case s.AttentionFactor != 0:
		return s.AttentionFactor
	case s.Mscale != 0 && s.MscaleAllDim != 0:
		return yarnGain(s.Factor, s.Mscale) / yarnGain(s.Factor, s.MscaleAllDim)
	}
	return yarnGain(s.Factor, 1)
}

func yarnGain(factor, mscale float64) float64 { return 1 + 0.1*mscale*math.Log(max(factor, 1)) }
