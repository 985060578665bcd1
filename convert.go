package moeckpt

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/rules"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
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
	// default), "cpu", "cuda" or "cuda:N".
	Verify bool
	Device string
	// Warn, if set, is told each of the Summary's warnings as soon as it is known: most before anything is written.
	Warn func(warning string)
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
	target, err := lookupLayout(o.To)
	if err != nil {
		return nil, err
	}
	source, err := open(ctx, src, o.OpenOptions, target.Traits().Plain)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	if !target.Traits().Plain {
		source.recognise()
	}
	return (&conversion{source: source, target: target, options: o}).run(ctx, dst)
}

// Reshard is Convert to the source's own layout. What the options do not name stays as it is, where
// that is valid. A source with optimizer state is refused unless WeightsOnly is set.
func Reshard(ctx context.Context, src, dst string, o ConvertOptions) (*Summary, error) {
	source, err := open(ctx, src, o.OpenOptions, false)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	var optimizerBytes int64
	for _, omitted := range source.Omitted {
		if omitted.Optimizer {
			optimizerBytes += max(omitted.Bytes, 1)
		}
	}
	if optimizerBytes > 0 && !o.WeightsOnly {
		return nil, fmt.Errorf("%s holds %s of optimizer state, which cannot be resharded yet; --weights-only leaves it behind",
			source.Path, units.Bytes(optimizerBytes))
	}
	return (&conversion{source: source, target: source.layout, options: o, reshard: true}).run(ctx, dst)
}

type conversion struct {
	source  *Checkpoint
	target  layouts.Layout
	options ConvertOptions
	reshard bool

	model    *edited
	output   *layouts.Output
	plan     *shard.Plan
	manifest manifest.Manifest
}

func (c *conversion) run(ctx context.Context, dst string) (*Summary, error) {
	o := c.options
	writing, err := o.resolve()
	if err != nil {
		return nil, err
	}
	device, err := parseDevice(o.Device)
	if err != nil {
		return nil, err
	}
	if err := checkApart(c.source, dst); err != nil {
		return nil, err
	}
	if err := c.place(ctx); err != nil {
		return nil, err
	}
	if err := c.makePlan(); err != nil {
		return nil, err
	}
	summary := c.summarise(dst)
	for _, warning := range summary.Warnings {
		if o.Warn != nil {
			o.Warn(warning)
		}
	}
	if o.Verify && !o.DryRun {
		opened, err := device.open(o.Jobs)
		if err != nil {
			return nil, err
		}
		defer opened.Close()
		writing.Verify = func(dir string) (err error) {
			if summary.Verification, err = c.verify(ctx, dir, dst, opened); err == nil && !summary.Verification.OK() {
				err = ErrDifferent
			}
			return err
		}
	}
	writing.Manifest, writing.Source, writing.Settings = c.manifest, sourceDigest(c.source), c.settings()
	c.watchSource(&writing)
	writing.CheckSource = replicaCheck(ctx, c.source.Model.Values, o.Jobs)
	if err := summary.write(ctx, c.plan, writing, o.DryRun); errors.Is(err, ErrDifferent) {
		return summary, err
	} else if err != nil {
		return nil, err
	}
	return summary, nil
}

// place edits the model and has the target lay it out.
func (c *conversion) place(ctx context.Context) (err error) {
	o, traits := c.options, c.target.Traits()
	if err := checkGrid(o.Grid); err != nil {
		return err
	}
	if err := o.check(c.target); err != nil {
		return err
	}
	if c.source.noSpec != nil {
		return fmt.Errorf("%s is not the model that %s describes: %w", c.source.Path, c.source.configPath, c.source.noSpec)
	}
	if c.source.Model.Spec == nil && !traits.Plain && !traits.Published {
		return c.source.errNoFamily()
	}
	if c.model, err = o.apply(ctx, c.source, c.target); err != nil {
		return err
	}
	target := layouts.Target{Grid: o.Grid, Dialect: o.Dialect, Source: c.source.Checkpoint, Reshard: c.reshard, AllowLossy: o.AllowLossy}
	if traits.Plain && target.Dialect.Set == nil {
		target.Dialect.Set = o.Set
	} else if len(o.Set) > 0 && !traits.Plain && !c.source.layout.Traits().Plain {
		return errors.New("--set gives a rule file its parameters, and neither side is one")
	}
	c.output, err = c.target.Place(c.model.Model, target)
	return err
}

// maxRanks bounds each axis of a grid, so that a slip of the finger is an error and not a hang.
const maxRanks = 1 << 16

func checkGrid(g layouts.Grid) error {
	for _, size := range slices.Concat([]int{g.TP, g.PP, g.VPP, g.EP, g.ETP, g.TP2}, g.PPLayers) {
		if size < 0 || size > maxRanks {
			return fmt.Errorf("the grid %v has a size outside 1 to %d", g, maxRanks)
		}
	}
	return nil
}

func (c *Checkpoint) errNoFamily() error {
	var names []string
	for _, family := range model.Families() {
		names = append(names, family.Name)
	}
	what, kind := "has no config (give one with --config)", model.ErrUnknownFamily
	if c.baseConfig != nil {
		what, kind = fmt.Sprintf("is of the unknown family %q", c.baseConfig.Family()), &model.UnknownFamilyError{ModelType: c.baseConfig.Family()}
	}
	return errkind.Errorf(kind, "%s %s, so it can go only to hf, hf-fused or a rule file; known families: %s", c.Path, what, strings.Join(names, " "))
}

// makePlan adds the side files to the layout's, and has the planner prove the whole.
func (c *conversion) makePlan() (err error) {
	if c.manifest, err = newManifest(c.target, c.output); err != nil {
		return err
	}
	if spec := c.model.Spec; spec != nil && spec.VocabPadded && c.target.Traits().Published {
		c.manifest.PaddedVocab = spec.Vocab
	}
	if traits := c.target.Traits(); !traits.Published && !traits.Plain {
		c.manifest.AbsentCopies = c.model.Copies.Absent
	}
	side, err := sideFiles(&c.manifest, c.model.Values, c.output.Aside, c.configToKeep(), c.source.Assets, c.target.Traits().Published)
	if err != nil {
		return err
	}
	files := slices.Concat(c.output.Files, side)
	if slices.ContainsFunc(files, func(f shard.File) bool { return f.Path == manifest.Name }) {
		return fmt.Errorf("the name %s is reserved", manifest.Name)
	}
	values := c.model.Values
	if len(c.output.Extra) > 0 {
		values = maps.Clone(values)
		maps.Copy(values, c.output.Extra)
	}
	c.plan, err = shard.NewPlan(values, files)
	return err
}

// configToKeep returns the config that a later export should start from. One that was made up around
// placeholders is not kept, since it would turn them into facts.
func (c *conversion) configToKeep() *model.Config {
	m := c.model
	if c.source.baseConfig == nil && (len(m.Unknown) > 0 || m.Spec != nil && m.Spec.VocabPadded) {
		return nil
	}
	if m.base == nil {
		return m.Config
	}
	return m.base
}

func newManifest(layout layouts.Layout, output *layouts.Output) (manifest.Manifest, error) {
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
func (c *conversion) settings() string {
	o := c.options
	var config []byte
	if c.model.base != nil {
		config = c.model.base.Bytes()
	}
	text, _ := json.Marshal([]any{c.manifest, c.source.Layout, config, o.Set, o.DType, o.AddZeroExperts, o.ZeroBias, o.RemoveZeroExperts, o.Drop})
	return string(text)
}
