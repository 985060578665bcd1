package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/model/internal/zeroexpert"
)

// ZeroOptions are the choices of AddZeroExperts.
type ZeroOptions struct {
	// Bias, if set, is the new experts' selection bias, or their logit bias in a router that has only
	// that. It makes them live at once, which is lossy.
	Bias *float64
	// AllowLossy goes on where the function would change.
	AllowLossy bool
}

// Change says what adding or removing zero experts did.
type Change struct {
	// Exact says that the model computes the same function as before. If not, Reason says why.
	Exact  bool
	Reason string
	// Params lists the parameters that were changed, added or removed.
	Params []Param
}

// AddZeroExperts returns the model with count more zero experts in each MoE layer. Unless the options
// allow otherwise, they are out of reach and the model computes the same function.
func (m *Model) AddZeroExperts(count int, options ZeroOptions) (*Model, *Change, error) {
	if err := inRange("the number of zero experts to add", count, 1, MaxExperts); err != nil {
		return nil, nil, err
	}
	if bias := options.Bias; bias != nil && finite("", float64(float32(math.Abs(*bias)))) != nil {
		return nil, nil, fmt.Errorf("--zero-bias is %v; want a finite number", *bias)
	}
	edited, change, err := m.editRouters(func(r *zeroexpert.Router) (string, error) { return r.Add(count, options.Bias) })
	return refuseLossy(edited, change, err, options.AllowLossy, fmt.Sprintf("adding %d zero experts", count))
}

// RemoveZeroExperts is the inverse of AddZeroExperts, and needs nothing but the weights. It removes
// the zero experts that are out of reach, where that leaves the function unchanged, and keeps any
// that the model was trained with. With allowLossy it removes them all.
func (m *Model) RemoveZeroExperts(allowLossy bool) (*Model, *Change, error) {
	// Every layer has to lose the same number, or no config could describe the result.
	removable, zeros := MaxExperts, 0
	_, _, err := m.editRouters(func(r *zeroexpert.Router) (string, error) {
		count, err := r.Removable()
		removable, zeros = min(removable, count), max(zeros, r.ZeroExperts)
		return "", err
	})
	if err != nil {
		return nil, nil, err
	}
	if zeros == 0 {
		return nil, nil, errors.New("the model has no zero experts to remove")
	}
	edited, change, err := m.editRouters(func(r *zeroexpert.Router) (string, error) { return r.Remove(removable, allowLossy) })
	if err == nil {
		err = edited.dropIdleBias()
	}
	return refuseLossy(edited, change, err, allowLossy, "removing the zero experts")
}

// editRouters returns a copy of the model after an edit of each router. edit says why it was lossy, if it was.
func (m *Model) editRouters(edit func(*zeroexpert.Router) (lossy string, err error)) (*Model, *Change, error) {
	if m.Spec == nil {
		return nil, nil, errors.New("zero experts need a known family, which says how the router works")
	}
	edited, spec, change := m.clone(), m.Spec.Clone(), &Change{}
	for layer := range len(spec.Layers) + len(spec.MTP) {
		moe := &spec.Layer(layer).MoE
		if moe.Experts == 0 {
			continue
		}
		weight, logits, bias := Param{Role: RouterWeight, Layer: layer}, Param{Role: RouterBias, Layer: layer}, Param{Role: SelectionBias, Layer: layer}
		r := zeroexpert.Router{
			Settings: zeroexpert.Settings(moe.Router), Experts: moe.Experts, ZeroExperts: moe.ZeroExperts,
			Weight: m.Values[weight.String()], Logits: m.Values[logits.String()],
		}
		if r.Weight == nil {
			return nil, nil, errors.New("the router is quantised; convert the model with --dtype bf16 first")
		}
		if err := r.LoadBias(m.Values[bias.String()]); err != nil {
			return nil, nil, err
		}
		lossy, err := edit(&r)
		if err != nil {
			return nil, nil, fmt.Errorf("layer %d: %w", layer, err)
		}
		moe.Router, moe.ZeroExperts, change.Reason = Router(r.Settings), r.ZeroExperts, cmp.Or(change.Reason, lossy)
		edited.Values[weight.String()], change.Params = r.Weight, append(change.Params, weight)
		if r.LogitBias {
			edited.Values[logits.String()], change.Params = r.Logits, append(change.Params, logits)
		}
		if r.SelectionBias {
			edited.Values[bias.String()], change.Params = r.Bias(), append(change.Params, bias)
		}
	}
	if len(change.Params) == 0 {
		return nil, nil, errors.New("the model has no MoE layer")
	}
	change.Exact = change.Reason == ""
	return edited, change, edited.reshape(spec)
}

func refuseLossy(edited *Model, change *Change, err error, allowed bool, edit string) (*Model, *Change, error) {
	if err == nil && !change.Exact && !allowed {
		err = fmt.Errorf("%s would change the model's function: %s; --allow-lossy goes on regardless", edit, change.Reason)
	}
	if err != nil {
		return nil, nil, err
	}
	return edited, change, nil
}

// dropIdleBias removes a selection bias that is all zeros, as AddZeroExperts gives to a router that
// had none. It stays in a model whose family has one.
func (m *Model) dropIdleBias() error {
	spec := m.Spec.Clone()
	for layer := range len(spec.Layers) + len(spec.MTP) {
		if bias := m.value(Param{Role: SelectionBias, Layer: layer}, ""); bias != nil {
			entries, err := zeroexpert.Floats(bias)
			if err != nil || slices.ContainsFunc(entries, func(b float32) bool { return b != 0 }) {
				return err
			}
		}
		spec.Layer(layer).MoE.Router.SelectionBias = false
	}
	if _, err := ConfigFor(m.Spec, m.Config); err == nil {
		return nil
	}
	return m.reshape(spec)
}
