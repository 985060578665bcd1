package nanotron

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/arith"
	"github.com/moeckpt/moeckpt/internal/torchtype"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (l layout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	if err := target.Allow(l.Name(), "tp", "pp", "ep", "dp", "nanotron-version", "rope-interleaved", "vocab-multiple", "vocab-padding"); err != nil {
		return nil, err
	}
	c, warnings, err := configFor(m.Spec, target.AllowLossy)
	if err = cmp.Or(err, m.Require()); err != nil {
		return nil, err
	}
	out := &layouts.Output{Marker: modelConfigFile, Aside: m.Carried, Lossy: len(warnings) > 0, Warnings: warnings}
	s, err := chooseSettings(c, m, target, out)
	if err != nil {
		return nil, err
	}
	fill, err := padding.Plan(m, c.Vocab, target.Dialect.VocabPadding)
	if err != nil {
		return nil, err
	}
	values := maps.Clone(m.Values)
	if target.Training != nil {
		if err := fill.AddStates(m, target.Training); err != nil {
			return nil, err
		}
		maps.Copy(values, target.Training.Values)
	}
	out.Extra, out.Dialect.VocabPadding = fill.Values, strings.ToLower(target.Dialect.VocabPadding)
	maps.Copy(values, fill.Values)
	stage := stages(c, out.Grid.PP)
	out.Warnings = slices.Concat(out.Warnings, fill.Warnings, gridWarnings(c, out.Grid, stage), trainingWarnings(m.Config, target))
	pl := placement{c, m.Spec, &fill}
	for p := range pl.parameters() {
		name := p.fileName(out.Grid)
		if name.sharded() {
			name.pp.index, name.doubled = stage[p.ppBlock], s.version.doubled
		}
		for i := range name.shard().of {
			file, err := placeShard(values, p, name.withShard(i), s.version)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", p.name, err)
			}
			out.Files = append(out.Files, file)
		}
	}
	if target.Training != nil {
		if err := placeTraining(target, s, pl, values, out); err != nil {
			return nil, err
		}
	}
	configs, err := configFiles(s)
	if err != nil {
		return nil, err
	}
	out.Files = append(out.Files, configs...)
	out.Note, err = json.Marshal(note{m.Spec.Vocab, m.Spec.VocabPadded, c.Vocab})
	return out, err
}

// chooseSettings completes c, and fills in out's grid and dialect.
func chooseSettings(c *modelConfig, m *model.Model, target layouts.Target, out *layouts.Output) (*settings, error) {
	var source *settings
	var kept layouts.Checkpoint
	if target.Source != nil {
		source, _ = target.Source.Native.(*settings)
	}
	v := defaultVersion(c)
	if source != nil && target.Reshard {
		kept = *target.Source
		if slices.Contains(versions, source.version) {
			v = source.version
		}
	}
	copyOtherSettings(c, source, m.Config)

	v, err := chooseVersion(c, target.Dialect.NanotronVersion, v)
	if err != nil {
		return nil, err
	}
	if source != nil && source.run != nil && source.version != v {
		out.Warnings = append(out.Warnings, fmt.Sprintf("the source's training settings and step are not kept, because format %s spells them differently", v.number))
	}
	if err := chooseRope(c, cmp.Or(target.Dialect.RopeInterleaved, kept.Dialect.RopeInterleaved)); err != nil {
		return nil, err
	}
	if out.Grid, err = chooseGrid(c, target.Grid, kept.Grid); err != nil {
		return nil, err
	}
	if out.Grid.DP = target.Grid.DP; source != nil && source.run != nil && out.Grid.DP > 0 && out.Grid.DP != source.dataRanks() {
		out.Warnings = append(out.Warnings, fmt.Sprintf("dp goes from %d to %d, and the global batch with it, "+
			"unless tokens.micro_batch_size or tokens.batch_accumulation_per_replica makes up for that", source.dataRanks(), out.Grid.DP))
	}
	multiple := cmp.Or(target.Dialect.VocabMultiple, kept.Dialect.VocabMultiple, 1)
	if multiple < 1 || multiple > maxVocab {
		return nil, fmt.Errorf("--vocab-multiple is %d; want 1 to %d", multiple, maxVocab)
	}
	step := multiple * out.Grid.TP
	c.Vocab = arith.RoundUp(c.Vocab, step)
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("nanotron cannot hold this model: %w", err)
	}
	out.Dialect = dialect(c, v, multiple)
	dtype, err := m.Values.DType(m.Spec.Expr(model.Param{Role: model.Embedding}))
	if err != nil {
		return nil, err
	}
	return settings{model: c, version: v}.withRun(source, out.Grid, document{"dtype": torchtype.Name(dtype), "make_vocab_size_divisible_by": multiple})
}

// trainingWarnings says how a run from the output would train differently from the source.
func trainingWarnings(published *model.Config, target layouts.Target) (warnings []string) {
	if source := target.Source; source != nil && source.Iteration > 0 && target.Training == nil {
		warnings = append(warnings, fmt.Sprintf("the run starts over: nanotron goes on from step %d only with the state of its optimizer and scheduler, which is not written", source.Iteration))
	}
	if published == nil {
		return warnings
	}
	for _, key := range []string{"attention_dropout", "router_jitter_noise", "output_router_logits"} {
		if value, _ := published.Get(key); switchedOn(value) {
			warnings = append(warnings, fmt.Sprintf("the config has %s %v, but nanotron trains with no dropout, router noise or auxiliary loss", key, value))
		}
	}
	return warnings
}

func placeShard(values shard.Values, p parameter, name fileName, v version) (shard.File, error) {
	e, pairs := p.share(name.shard())
	if p.flipped(name) {
		e = shard.Transpose(e)
	}
	metadata := map[string]string{}
	if name.sharded() {
		metadata = map[string]string{versionKey: v.number, shapeKey: formatShape(p.expr().Shape()), pairsKey: formatPairs(pairs, p.axis)}
	}
	return values.File(name.path(), []shard.Placement{{Name: tensorKey, Expr: e, DType: p.dtype}}, func(infos []tensor.Info) (formats.Image, error) {
		return safetensors.Image(infos, metadata)
	})
}

func configFiles(s *settings) ([]shard.File, error) {
	run, runErr := formatYAML(s.run)
	metadata, metadataErr := formatJSON(s.metadata)
	config, configErr := formatJSON(section(section(s.run, "model"), "model_config"))
	files := []shard.File{shard.TextFile(runConfigFile, run), shard.TextFile(metadataFile, metadata), shard.TextFile(modelConfigFile, config)}
	if err := cmp.Or(runErr, metadataErr, configErr); err != nil {
		return nil, err
	}
	return files, cmp.Or(readBack(s.model, run, "model", "model_config"), readBack(s.model, config))
}

// readBack parses a file that was just formatted, and checks that the model_config under keys equals c.
func readBack(c *modelConfig, text []byte, keys ...string) error {
	doc, err := parseDocument(text)
	for _, key := range keys {
		doc = section(doc, key)
	}
	var read *modelConfig
	if err == nil {
		read, err = parseModelConfig(doc)
	}
	if err != nil {
		return fmt.Errorf("nanotron's config cannot be read back: %w", err)
	}
	if lost := c.spec().Differences(read.spec()); len(lost) > 0 || read.interleaved() != c.interleaved() {
		return fmt.Errorf("nanotron's config cannot say %s", cmp.Or(strings.Join(lost, "; "), "rope_interleaved"))
	}
	return nil
}
