// Package conversion joins a source, its edits and a target layout into one plan.
package conversion

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/engine/edit"
	"github.com/moeckpt/moeckpt/internal/engine/source"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/tensor"
)

// Options are those of moeckpt.ConvertOptions that bear on the plan.
type Options struct {
	Grid      layouts.Grid
	Dialect   layouts.Dialect
	Set       map[string]string
	Edits     edit.Options
	Reshard   bool
	DryRun    bool
	Jobs      int
	MaxMemory int64
}

// Conversion is a conversion that is planned and not yet written.
type Conversion struct {
	Output *layouts.Output
	Plan   *shard.Plan
	// Training is the state that is carried, if any.
	Training *model.Training

	source   *source.Checkpoint
	target   layouts.Layout
	options  Options
	model    *edit.Result
	manifest manifest.Manifest
	// weights are the source's own, and states what is taken of its optimizer.
	weights, states shard.Values
	// mtpAside holds the MTP layers that the target has no place for.
	mtpAside []shard.Placement
	// replacedDType is that of the weights whose masters were taken instead, if they were.
	replacedDType tensor.DType
}

// New plans a conversion.
func New(ctx context.Context, src *source.Checkpoint, target layouts.Layout, o Options) (*Conversion, error) {
	c := &Conversion{source: src, target: target, options: o, weights: src.Model.Values}
	if err := c.place(ctx); err != nil {
		return nil, src.WithAbsentModel(err)
	}
	if err := c.makePlan(); err != nil {
		return nil, err
	}
	return c, c.warnOfStateReplicas(ctx)
}

// Prepare tells a run what it writes from, so that it can refuse to mix two conversions or two sources.
func (c *Conversion) Prepare(ctx context.Context, o *run.Options) {
	o.Manifest, o.Settings, o.Clone = c.manifest, c.settings(), c.Output.Dialect.Reflink
	o.CheckSource = func(part run.Part) error {
		if err := source.ReplicaCheck(ctx, c.weights, c.options.Jobs)(part); err != nil || c.options.Edits.AllowLossy {
			return err
		}
		return c.checkStateReplicas(ctx, part)
	}
	c.source.Watch(o)
}

// place edits the model and has the target lay it out.
func (c *Conversion) place(ctx context.Context) (err error) {
	o, traits := c.options, c.target.Traits()
	if traits.ReadOnly {
		_, err := c.target.Place(c.source.Model, layouts.Target{}) // It says what to write instead.
		return err
	}
	if lossy := c.source.Lossy; lossy != "" && !o.Edits.AllowLossy {
		return fmt.Errorf("%s: %s; --allow-lossy goes on without it", c.source.Path, lossy)
	}
	if err := checkGrid(o.Grid); err != nil {
		return err
	}
	if err := o.Edits.Check(c.target); err != nil {
		return c.alsoRefuseState(err)
	}
	if c.source.Mismatch != nil {
		return fmt.Errorf("%s is not the model that %s describes: %w", c.source.Path, c.source.ConfigPath, c.source.Mismatch)
	}
	if c.source.Model.Spec == nil && !traits.Plain && !traits.Published {
		return c.source.ErrNoFamily()
	}
	if err := c.takeTraining(ctx); err != nil {
		return err
	}
	if c.model, err = o.Edits.Apply(ctx, c.source, c.target, o.DryRun, o.Jobs, o.MaxMemory); err != nil {
		return err
	}
	target := layouts.Target{Grid: o.Grid, Dialect: o.Dialect, Source: c.source.Checkpoint, Reshard: o.Reshard, AllowLossy: o.Edits.AllowLossy}
	if traits.Plain && target.Dialect.Set == nil {
		target.Dialect.Set = o.Set
	} else if len(o.Set) > 0 && !traits.Plain && !c.source.Format.Traits().Plain {
		return errors.New("--set gives a rule file its parameters, and neither side is one")
	}
	return c.placeModel(target)
}

// maxRanks bounds each axis of a grid, so that a slip of the finger is an error and not a hang.
const maxRanks = 1 << 16

func checkGrid(g layouts.Grid) error {
	for _, size := range slices.Concat([]int{g.TP, g.PP, g.VPP, g.EP, g.ETP, g.TP2, g.DP}, g.PPLayers) {
		if size < 0 || size > maxRanks {
			return fmt.Errorf("the grid %v has a size outside 1 to %d", g, maxRanks)
		}
	}
	return nil
}

// makePlan adds the side files to the layout's, and has the planner prove the whole.
func (c *Conversion) makePlan() (err error) {
	if c.manifest, err = NewManifest(c.target, c.Output); err != nil {
		return err
	}
	if spec := c.model.Spec; spec != nil && spec.VocabPadded && c.target.Traits().Published {
		c.manifest.PaddedVocab = spec.Vocab
	}
	if traits := c.target.Traits(); !traits.Published && !traits.Plain {
		c.manifest.AbsentCopies, c.manifest.StackedMTP = c.model.Copies.Absent, c.model.StackedMTP
	}
	side, err := sideFiles(&c.manifest, c.model.Values, c.Output.Aside, c.mtpAside, c.configToKeep(), c.source.Assets, c.target.Traits().Published)
	if err != nil {
		return err
	}
	files := slices.Concat(c.Output.Files, side)
	if slices.ContainsFunc(files, func(f shard.File) bool { return f.Path == manifest.Name }) {
		return fmt.Errorf("the name %s is reserved", manifest.Name)
	}
	values := c.model.Values
	if len(c.Output.Extra) > 0 || c.Training != nil {
		values = maps.Clone(values)
		maps.Copy(values, c.Output.Extra)
	}
	if c.Training != nil {
		addTraining(values, c.Training)
	}
	c.Plan, err = shard.NewPlan(values, files)
	return err
}

// configToKeep returns the config that a later export should start from. One that was made up around
// placeholders is not kept, since it would turn them into facts.
func (c *Conversion) configToKeep() *model.Config {
	m := c.model
	if c.source.BaseConfig == nil && (len(m.Unknown) > 0 || m.Spec != nil && m.Spec.VocabPadded) {
		return nil
	}
	if m.Base == nil {
		return m.Config
	}
	return m.Base
}

// NewManifest returns the moeckpt.json of an output, less its files.
func NewManifest(layout layouts.Layout, output *layouts.Output) (manifest.Manifest, error) {
	m := manifest.Manifest{Layout: layout.Name(), Note: output.Note, Marker: output.Marker}
	if ruleFile, ok := layout.(*rules.Layout); ok {
		m.Rules = string(ruleFile.Text())
	}
	var errGrid, errDialect error
	m.Grid, errGrid = json.Marshal(output.Grid)
	m.Dialect, errDialect = json.Marshal(output.Dialect)
	return m, errors.Join(errGrid, errDialect)
}

// settings spells out every choice that shapes the output, for a resumed run to compare.
func (c *Conversion) settings() string {
	o, e := c.options, c.options.Edits
	var config []byte
	if c.model.Base != nil {
		config = c.model.Base.Bytes()
	}
	text, _ := json.Marshal([]any{c.manifest, c.source.Layout, config, o.Set, e.DType, e.AddZeroExperts, e.ZeroBias, e.RemoveZeroExperts, e.Drop})
	if e.Quantize != "" || e.QuantizeLike != "" || len(e.Keep) > 0 {
		text = fmt.Appendf(text, " quantised %q %v %q", e.Quantize, e.QuantizeLike != "", e.Keep)
	}
	for _, path := range e.Adapters { // The source's digest covers their files, but not their order.
		text = fmt.Appendf(text, " adapter %q", filepath.Base(path))
	}
	if e.MasterWeights {
		return string(text) + " master weights"
	}
	return string(text)
}
