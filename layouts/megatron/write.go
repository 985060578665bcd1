package megatron

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/hashtable"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/optim"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// writer returns the layout that writes for l. What Megatron-Bridge saved stays its own when it is resharded.
func (l *layout) writer(target layouts.Target) *layout {
	if target.Reshard && l.Name() == nameDist && runOf(target.Source) != nil {
		return &layout{bridge, true, l.place}
	}
	return l
}

// MTPObstacle says why the framework cannot build an architecture's MTP layers, or returns "".
func (l *layout) MTPObstacle(spec *model.Spec, target layouts.Target) string {
	switch arch, name := blocks.Summarise(spec, l.framework), l.framework.Name; {
	case arch.SharesFinalNorm():
		return "they share the model's final norm, and " + name + " gives each one of its own"
	case arch.NeedsExaoneProvider() && !l.writer(target).denseMTP:
		return "they are dense, and " + name + " builds them like the last layer, with experts; --to " + nameBridge + " has them for EXAONE"
	}
	return ""
}

func (l *layout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	l = l.writer(target)
	p, err := l.newPlan(m, target)
	if err != nil {
		return nil, err
	}
	p.planCloning(target)
	tracker, directory := disk.IterationNames(p.iteration)
	if l.noRelease {
		tracker, directory = strconv.Itoa(p.iteration), disk.NumberedDirectory(p.iteration)
	}
	files, err := p.files(directory)
	if err != nil {
		return nil, err
	}
	dialect := publicDialect(p.dialect, p.arch)
	dialect.VocabPadding, dialect.Iteration = strings.ToLower(target.Dialect.VocabPadding), target.Dialect.Iteration
	if dialect.Reflink = target.Dialect.Reflink; p.optimizer != nil {
		dialect.OptimizerForm = p.optimizer.Form
	}
	out := &layouts.Output{
		Grid:     p.grid.Public(),
		Dialect:  dialect,
		Files:    append(files, shard.TextFile(flagsFile, p.flagsText()), shard.TextFile(disk.TrackerFile, []byte(tracker))),
		Extra:    p.own,
		Marker:   disk.TrackerFile,
		Aside:    m.Carried,
		Note:     p.note(),
		Lossy:    p.lossy,
		Warnings: p.warnings,
	}
	if l.finish != nil {
		err = l.finish(p, target, directory, out)
	}
	return out, err
}

// A plan is everything decided about a checkpoint before its files are laid out.
type plan struct {
	layout    *layout
	model     *model.Model
	arch      *blocks.Architecture
	dialect   blocks.Dialect
	grid      grid.Grid
	vocabRows int
	iteration int // 0 is a release
	fill      padding.Fill
	optimizer *optim.Writer // nil if only the weights are written
	// keepsPlace says that the source's iteration and counters go on, though there is no optimizer.
	keepsPlace bool
	// towers are the carried tensors that the files hold, and aside the others, if the profile has towers.
	towers []disk.TowerTensor
	aside  []string
	// own holds the values that the files have besides the model's, or in their place.
	own      shard.Values
	cloned   shard.Values // nil without --reflink
	noted    map[string]notedVector
	settings args.Settings
	// recorded are the source's args. inherited are the same if the framework is, and lie under the settings.
	recorded, inherited map[string]any
	// comments go into the flags file, and warnings to the user as well.
	comments, warnings []string
	lossy              bool // allowed only by --allow-lossy
}

func (p *plan) comment(texts ...string) { p.comments = append(p.comments, cond.Texts(texts...)...) }
func (p *plan) warn(texts ...string)    { p.warnings = append(p.warnings, cond.Texts(texts...)...) }

func (l *layout) newPlan(m *model.Model, target layouts.Target) (*plan, error) {
	if err := l.checkRequest(m, target); err != nil {
		return nil, err
	}
	p := &plan{layout: l, model: m, arch: blocks.Summarise(m.Spec, l.framework), iteration: cmp.Or(target.Dialect.Iteration, l.iteration)}
	if err := p.arch.Check(); err != nil {
		return nil, l.cannotHold(err)
	}
	if why := l.MTPObstacle(m.Spec, target); why != "" {
		return nil, fmt.Errorf("%s cannot hold the MTP layers: %s", l.Name(), why)
	}
	kept, skipped := &native{dialect: l.defaultDialect()}, p.arch.SkippedShared()
	if source := nativeOf(target.Source); source != nil {
		if p.recorded = source.args.Plain(); source.layout.framework == l.framework {
			p.inherited = p.recorded
		}
		if target.Reshard && source.layout.Name() == l.Name() {
			kept = source
		}
		if blocks.Summarise(target.Source.Model.Spec, source.layout.framework).SkippedShared() != "" {
			skipped = "" // nothing changes
		}
	}
	if p.lossy = skipped != ""; p.lossy && !target.AllowLossy {
		return nil, errors.New(skipped + ", so the function would change; only a model without shared experts is exact, and --allow-lossy goes on")
	}
	if err := p.choose(target, kept); err != nil {
		return nil, err
	}
	if l.prepare != nil {
		if err := l.prepare(p, target); err != nil {
			return nil, err
		}
	}
	p.warnings, _ = p.arch.Gaps()
	p.own, p.noted = shard.Values{}, map[string]notedVector{}
	maps.Copy(p.own, p.fill.Values)
	maps.Copy(p.own, hashtable.As(tensor.I32, m.Spec, m.Values))
	if err := cmp.Or(p.restateVectors(nativeOf(target.Source) != nil), p.warnOfRouters()); err != nil {
		return nil, err
	}
	if err := p.planOptimizer(target); err != nil {
		return nil, err
	}
	p.describe(target.Dialect.Impl != "" || target.Dialect.Experts != "" || p.optimizer != nil && p.optimizer.IsFlat())
	p.warnOfOutput()
	p.describeStart(target.Source)
	written := args.New("its args", p.settings.Namespace(p.inherited))
	written.Origin = l.origin
	if err := p.readBack(written); err != nil {
		return nil, l.cannotHold(err)
	}
	return p, nil
}

func (l *layout) cannotHold(why error) error {
	return fmt.Errorf("%s cannot hold this model: %w", l.Name(), why)
}

func (l *layout) checkRequest(m *model.Model, target layouts.Target) error {
	flags := append([]string{"tp", "pp", "vpp", "ep", "etp", "pp-layers", "experts", "impl", "vocab-multiple", "vocab-padding", "iteration", "optimizer-form"}, l.flags...)
	if l.dist {
		flags = append(flags, "layer-keys")
	}
	if target.Training != nil {
		flags = append(flags, "dp")
	}
	if l.dist {
		flags = append(flags, "reflink")
	}
	if err := target.Allow(l.Name(), flags...); err != nil {
		return err
	}
	// A setting may stay unknown if whoever reads the new args will know that it is missing.
	switch {
	case target.Dialect.Iteration < 0:
		return fmt.Errorf("--iteration %d: want a number from 1 on", target.Dialect.Iteration)
	case m.Spec == nil:
		return errors.New(l.Name() + " needs a model of a known family, not a plain state dict")
	case target.Reshard || l.origin == args.OfConfig:
		return nil
	case blocks.Summarise(m.Spec, l.framework).Attention.Sinks:
		return m.Require(keyPositions, keyScaling)
	}
	return m.Require(keyPositions, keyChunk, keyTemperature)
}

func nativeOf(source *layouts.Checkpoint) *native {
	if source == nil {
		return nil
	}
	found, _ := source.Native.(*native)
	return found
}

// choose settles the dialect, the grid and the padding. What the target does not name is as in kept.
func (p *plan) choose(target layouts.Target, kept *native) (err error) {
	if p.dialect, err = p.layout.chooseDialect(kept.dialect, target.Dialect); err != nil {
		return err
	}
	if err := p.chooseLayerKeys(target.Dialect.LayerKeys); err != nil {
		return err
	}
	if why := p.layout.refusal(p.arch, p.dialect); why != "" {
		return p.layout.cannotHold(errors.New(why))
	}
	if err := checkDialect(p.dialect, p.arch); err != nil {
		return err
	}
	if p.grid, err = p.chooseGrid(target.Grid, kept.grid); err != nil {
		return err
	}
	step := max(p.dialect.VocabMultiple*p.grid.TP, 1)
	p.vocabRows = arith.RoundUp(p.arch.Vocab, step)
	if arith.CeilDiv(p.vocabRows, p.grid.TP)*(p.grid.TP-1) >= p.vocabRows {
		return fmt.Errorf("--tp %d leaves a rank none of %d tokens; pad them with --vocab-multiple 1", p.grid.TP, p.vocabRows)
	}
	p.fill, err = padding.Plan(p.model, p.vocabRows, target.Dialect.VocabPadding)
	return err
}

// warnOfOutput says what stands between the output and a run that goes on from the source.
func (p *plan) warnOfOutput() {
	respelled, ignored := p.arch.RopeCaveats()
	p.warn(
		cond.Text(p.vocabRows%p.grid.TP != 0, fmt.Sprintf("--tp %d does not divide %d tokens, so the last rank is short, as MindSpeed's converter leaves it; "+
			"to train, pad them with --vocab-multiple 1", p.grid.TP, p.vocabRows)),
		respelled, ignored,
		cond.Text(p.arch.VocabPadded && p.vocabRows > p.arch.Vocab && len(p.fill.Values) == 0,
			"the source's padding rows cannot be told from its tokens, so the new ones are zeros, which raises the loss; with --config they repeat the source's"),
		cond.Text(len(p.model.Unknown) > 0, fmt.Sprintf("the source does not record %s, so %s leaves that out; --config supplies it",
			strings.Join(p.model.Unknown, ", "), flagsFile)),
	)
	p.warn(p.fill.Warnings...)
}
