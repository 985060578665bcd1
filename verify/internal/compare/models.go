// Package compare compares checkpoints without running them: their tensors, their replicas and their settings.
package compare

import (
	"cmp"
	"context"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/share"
)

// Models is the logical models of a pair, brought into one form by Align.
type Models struct {
	rankview.Pair
	// Share confines every comparison of tensors, states and counters.
	Share *share.Share
	Log   *outcome.Log
	// Jobs is the number of goroutines that may compare at once.
	Jobs int
	// Rounded allows each of B's weights its rounding. A TensorCheck then sets Rounding.
	Rounded  bool
	Rounding Rounding

	// Edited names the parameters that Align changed by inserting zero experts.
	Edited []string
	// PaddingDiffers is set by a TensorCheck.
	PaddingDiffers bool

	// want and got should be equal: they are dequantised, and have their edits applied.
	want, got *model.Model
}

// Align comes before any comparison. With zeroExperts it makes up for an exact insertion of zero experts, which
// suits only a run whose forward pass can show that the function was kept.
func (m *Models) Align(ctx context.Context, zeroExperts bool) (err error) {
	if m.B == nil {
		return nil
	}
	if m.want, err = m.logical(ctx, m.A.Name, cmp.Or(m.A.Edited, m.A.Model)); err != nil {
		return fmt.Errorf("%s: %w", m.A.Name, err)
	}
	if m.got, err = m.logical(ctx, m.B.Name, m.B.Model); err != nil {
		return fmt.Errorf("%s: %w", m.B.Name, err)
	}
	m.want, m.got = m.want.WithCopiesLike(m.got), m.got.WithCopiesLike(m.want)
	switch {
	case m.want.Spec == nil && m.got.Spec != nil:
		m.got, err = m.got.Flatten()
	case m.want.Spec != nil && m.got.Spec == nil:
		m.want, err = m.want.Flatten()
	case zeroExperts:
		m.want, m.got = m.withZeroExpertsOf(m.want, m.got), m.withZeroExpertsOf(m.got, m.want)
	}
	return err
}

// logical returns a model dequantised, with a place of its own for each tied head or MTP copy that differs.
func (m *Models) logical(ctx context.Context, name string, own *model.Model) (*model.Model, error) {
	own, warnings, err := own.ProveCopies(ctx, m.Jobs)
	if err != nil {
		return nil, err
	}
	for _, warning := range warnings {
		m.Log.Warnf("%s: %s", name, warning)
	}
	return own.Dequantised()
}

// withZeroExpertsOf returns own with as many zero experts as other has, if there is an exact way to add them.
func (m *Models) withZeroExpertsOf(own, other *model.Model) *model.Model {
	missing := rankview.ZeroExperts(other.Spec) - rankview.ZeroExperts(own.Spec)
	if missing <= 0 {
		return own
	}
	enlarged, change, err := own.AddZeroExperts(missing, model.ZeroOptions{})
	if err != nil {
		m.Log.Warnf("the checkpoints differ by %s, which cannot be an exact insertion: %v", display.Count(missing, "zero expert"), err)
		return own
	}
	for _, param := range change.Params {
		m.Edited = append(m.Edited, param.String())
	}
	return enlarged
}
