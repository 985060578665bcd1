package diagnose

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// fingerprint stands for a matrix of any size by its products with a fixed random vector, from each side.
// Equal rows give exactly equal numbers, wherever they lie. A vector is a matrix of one column.
type fingerprint struct {
	rows, cols []float64
	// squares is the sum of the squared elements, which no reordering changes.
	squares float64
}

func fingerprintOf(w rankview.Weight) (fingerprint, error) {
	const bandElements = 1 << 20
	if w.Err() != nil {
		return fingerprint{}, w.Err()
	}
	height, width := w.Len(0), max(w.Len(1), 1)
	probe := probeVector(max(height, width))
	s := fingerprint{rows: make([]float64, height), cols: make([]float64, width)}
	band := max(1, bandElements/width)
	values := make([]float32, min(band, height)*width)
	for first := 0; first < height; first += band {
		box := tensor.Whole(w.Shape()).With(0, first, min(band, height-first))
		values = values[:box.Size.Elements()]
		if err := w.Read(box, kernels.FloatBlock(values, box.Size)); err != nil {
			return fingerprint{}, err
		}
		for i := range box.Size[0] {
			s.addRow(first+i, values[i*width:][:width], probe)
		}
	}
	return s, nil
}

func (s *fingerprint) addRow(i int, row []float32, probe []float64) {
	var product, squares float64
	for j, element := range row {
		v := float64(element)
		product += v * probe[j]
		squares += v * v
		s.cols[j] += v * probe[i]
	}
	s.rows[i] = product
	s.squares += squares
}

// probeVector starts with 1, so that the fingerprint of a vector is the vector itself.
func probeVector(n int) []float64 {
	random := rand.New(rand.NewPCG(1, 2))
	probe := make([]float64, n)
	for i := range probe {
		probe[i] = random.NormFloat64()
	}
	probe[0] = 1
	return probe
}

// apart returns the relative distance between two lists, or infinity if they cannot be compared.
func apart(want, got []float64) float64 {
	if len(want) != len(got) {
		return math.Inf(1)
	}
	var d outcome.Distance
	for i, v := range want {
		d.Add(outcome.Distance{Gap: (got[i] - v) * (got[i] - v), Norm: v * v})
	}
	if !d.Relative().Finite() {
		return math.Inf(1)
	}
	return float64(d.Relative())
}

// differing returns the indices at which two lists of one length differ, or either is not finite.
func differing(want, got []float64) (indices []int) {
	for i, v := range want {
		if v-got[i] != 0 {
			indices = append(indices, i)
		}
	}
	return indices
}

// reordered reports whether two lists hold the same numbers in some order.
func reordered(want, got []float64) bool {
	return slices.Equal(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
}

// AllZero reports whether a matrix holds nothing but zeros.
func AllZero(w rankview.Weight) (bool, error) {
	f, err := fingerprintOf(w)
	return f.squares == 0, err
}
