package padding

import (
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// TakeStates removes the padding rows' optimizer states from values, and returns them for Training.Padding.
func TakeStates(values shard.Values) shard.Values {
	taken := shard.Values{}
	for _, role := range roles {
		for _, state := range model.OptimizerStates() {
			if name := state.Of(Name(role)); values[name] != nil {
				taken[name] = values[name]
				delete(values, name)
			}
		}
	}
	return taken
}

// AddStates gives the rows in f.Values their optimizer states, so that State.Expr of f.Expr can be
// written. The source's rows keep theirs. Other rows are their own masters and have moments of zero.
func (f Fill) AddStates(m *model.Model, t *model.Training) (err error) {
	for _, role := range roles {
		rows := f.Values[Name(role)]
		for _, state := range model.OptimizerStates() {
			name, tokens := state.Of(Name(role)), t.Values[state.Of(model.Param{Role: role}.String())]
			if rows == nil || tokens == nil {
				continue
			}
			own := t.Padding[name]
			switch {
			case own != nil && !f.madeUp[role] && own.Shape().Equal(m.Padding[role].Shape()):
				if f.Values[name], err = cycle(own, rows.Shape()[0]); err != nil {
					return err
				}
			case state == model.Master:
				f.Values[name] = shard.Cast(rows, tokens.DType())
			default:
				f.Values[name] = shard.Constant(tensor.Block{Data: make([]byte, 8), DType: tokens.DType(), Shape: rows.Shape(), Strides: []int{0, 0}})
			}
		}
	}
	return nil
}
