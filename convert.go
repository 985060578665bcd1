package moeckpt

import (
	"cmp"
	"context"
	"errors"

	"github.com/moeckpt/moeckpt/internal/engine/conversion"
	"github.com/moeckpt/moeckpt/internal/engine/device"
	"github.com/moeckpt/moeckpt/internal/engine/edit"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// ConvertOptions say what to write, and how.
type ConvertOptions struct {
	OpenOptions
	// To names the target layout. Reshard has no use for it.
	To      string
	Grid    layouts.Grid
	Dialect layouts.Dialect
	Edits
	RunOptions
	// Verify compares the output with the source before it is published, on Device: "auto" (the
	// default), "cpu", "cuda" or "cuda:N". With Part, the processes divide that by layers.
	Verify bool
	Device string
	// Warn, if set, is told each of the Summary's warnings as soon as it is known: most before anything is written.
	Warn func(warning string)
}

// Edits change a model on its way. The zero value changes nothing.
type Edits struct {
	// DType is the type to cast weights to: BF16, F16, F32, or F8E4M3 for block-scaled FP8.
	DType tensor.DType
	// AddZeroExperts inserts that many zero experts into each MoE layer, leaving the function unchanged.
	AddZeroExperts int
	// ZeroBias, if set, is the selection bias of the new zero experts. It makes them live, and is lossy.
	ZeroBias          *float64
	RemoveZeroExperts bool
	// Drop holds globs of tensors to leave out.
	Drop []string
	// WeightsOnly lets Reshard leave optimizer state behind.
	WeightsOnly bool
	// AllowLossy goes on, with a warning, where the result would compute another function.
	AllowLossy bool
	// WithOptimizer makes Convert carry the training state, as Reshard does by itself.
	WithOptimizer bool
	// MasterWeights takes the weights from the optimizer's float32 copies.
	MasterWeights bool
	// Quantize stores the projections as fp8, fp8-ue8m0, fp8-channel, int4, nvfp4, mxfp4 or mxfp8.
	Quantize string
	// QuantizeLike is the path of a quantised release whose formats, modules, names and config to take.
	QuantizeLike string
	// Keep holds globs of modules that those two leave unquantised.
	Keep []string
	// Adapters holds the paths of LoRA adapters to merge, in order, before any cast or quantisation.
	Adapters []string
}

// ErrDifferent is the error of a conversion that failed its verification. The Summary that comes
// with it holds the report. Nothing was published, and the staging is kept.
var ErrDifferent = errors.New("the output differs from the source")

// Convert writes the checkpoint at src to dst in another layout. The source is never changed, and
// dst appears only when it is whole.
func Convert(ctx context.Context, src, dst string, o ConvertOptions) (*Summary, error) {
	if o.To == "" {
		return nil, errors.New("name the target layout with --to")
	}
	target, err := source.LookupLayout(o.To)
	if err != nil {
		return nil, err
	}
	from, err := source.OpenFor(ctx, src, source.Options(o.OpenOptions), target)
	if err != nil {
		return nil, err
	}
	if from.BaseConfig == nil && o.Config == "" && o.QuantizeLike != "" { // The release then supplies the config, as --config would.
		from.Close()
		o.Config = o.QuantizeLike
		return Convert(ctx, src, dst, o)
	}
	defer from.Close()
	return o.convert(ctx, from, dst, target, false)
}

// Reshard is Convert to the source's own layout. What the options do not name stays as it is, where
// that is valid. Training state is carried, or else refused, unless WeightsOnly is set.
func Reshard(ctx context.Context, src, dst string, o ConvertOptions) (*Summary, error) {
	from, err := source.OpenAsStored(ctx, src, source.Options(o.OpenOptions), false)
	if err != nil {
		return nil, err
	}
	defer from.Close()
	return o.convert(ctx, from, dst, from.Format, true)
}

func (o ConvertOptions) convert(ctx context.Context, from *source.Checkpoint, dst string, target layouts.Layout, reshard bool) (*Summary, error) {
	writing, errRun := o.resolve()
	choice, errDevice := device.Parse(o.Device)
	if err := cmp.Or(errRun, errDevice, from.CheckApart(dst)); err != nil {
		return nil, err
	}
	c, err := conversion.New(ctx, from, target, conversion.Options{
		Grid: o.Grid, Dialect: o.Dialect, Set: o.Set, Edits: edit.Options(o.Edits), Reshard: reshard, DryRun: o.DryRun, Jobs: o.Jobs, MaxMemory: o.MaxMemory,
	})
	if err != nil {
		return nil, err
	}
	if err := from.CheckApart(dst); err != nil { // again, since the edits may have opened more
		return nil, err
	}
	described := describe(from)
	summary := &Summary{
		Source: &described, Destination: Description{dst, target.Name(), described.Family, c.Output.Grid, c.Output.Dialect},
		Carried: c.Carried(), Omitted: c.Omitted(), Rules: c.Output.Rules, Edits: c.Edits(), Warnings: distinct(c.Warnings()),
	}
	summary.Training = accountOf(c.Training)
	if writing.Warn = o.Warn; o.Warn != nil {
		for _, warning := range summary.Warnings {
			o.Warn(warning)
		}
	}
	if o.Verify && !o.DryRun {
		on := choice.Start(o.Jobs, func() {})
		defer on.Close()
		if on.MayFail { // Nothing is written for a run that cannot be verified.
			if _, err := on.Wait(); err != nil {
				return nil, err
			}
		}
		o.addVerification(ctx, &writing, c, on, summary)
	}
	c.Prepare(ctx, &writing)
	if err = summary.write(ctx, c.Plan, writing, o.DryRun); err != nil && !errors.Is(err, ErrDifferent) {
		return nil, err
	}
	summary.Rounding = roundingOf(c.Quantised())
	return summary, err
}
