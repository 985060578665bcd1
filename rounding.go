package moeckpt

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/model"
)

// Rounding is what quantising changed in one kind of matrix. Errors are the L2 norm of the change over
// that of the weights. They cover what this process wrote, which is not all under Part or Resume.
type Rounding struct {
	// Kind is such as "expert gate" or, in an unknown family, "gate_proj".
	Kind     string  `json:"kind"`
	Format   string  `json:"format"`
	Matrices int     `json:"matrices"`
	Error    float64 `json:"error"`
	// Worst names the tensor of the matrix with the greatest error, WorstError.
	Worst      string  `json:"worst"`
	WorstError float64 `json:"worst_error"`
}

func roundingOf(matrices []model.QuantisedMatrix) (kinds []Rounding) {
	var sums []schemes.Error
	for _, m := range matrices {
		own, format := m.Rounded(), m.Scheme.String()
		if own == (schemes.Error{}) {
			continue
		}
		i := slices.IndexFunc(kinds, func(r Rounding) bool { return r.Kind == m.Kind && r.Format == format })
		if i < 0 {
			i, kinds, sums = len(kinds), append(kinds, Rounding{Kind: m.Kind, Format: format, Worst: m.Name}), append(sums, schemes.Error{})
		}
		sums[i].Add(own)
		kinds[i].Matrices, kinds[i].Error = kinds[i].Matrices+1, sums[i].Relative()
		if own.Relative() > kinds[i].WorstError {
			kinds[i].Worst, kinds[i].WorstError = m.Name, own.Relative()
		}
	}
	return kinds
}
