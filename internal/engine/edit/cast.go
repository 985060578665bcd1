package edit

import (
	"maps"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (m *Result) cast(dtype tensor.DType) error {
	before := m.Model
	if err := m.become(m.Cast(dtype)); err != nil {
		return err
	}
	for name, value := range before.Values {
		// Quantised weights, which are stored under other names than the result's, decode to BF16.
		from, to := tensor.BF16, dtype
		if after := m.Values[name]; after != nil {
			from, to = value.DType(), after.DType()
		}
		if !to.Holds(from) {
			m.RoundedTo = dtype
		}
	}
	m.Notes = append(m.Notes, "cast to "+dtype.String())
	return nil
}

// widen casts to F32 the parameters that the published model has in F32 and the trainer kept narrower. No value changes.
func (m *Result) widen(params []string) {
	wide, count := *m.Model, 0
	wide.Values = maps.Clone(m.Values)
	for _, name := range params {
		if v := wide.Values[name]; v != nil && v.DType() != tensor.F32 && v.DType().IsFloat() {
			wide.Values[name], count = shard.Cast(v, tensor.F32), count+1
		}
	}
	if count > 0 {
		m.Model, m.Notes = &wide, append(m.Notes, "widened "+display.Count(count, "tensor")+" to F32, as the model of --config has them")
	}
}
