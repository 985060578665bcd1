package grid

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

const layoutKey = "pipeline_model_parallel_layout"

// RecordedChunks returns the ChunkLayers that Megatron's flags describe, or nil if they describe none.
func (p Pipeline) RecordedChunks(a *args.Args, layers int) (counts []int) {
	embedding, loss := cond.Pick(a.On("account_for_embedding_in_pipeline_split"), 1, 0), cond.Pick(a.On("account_for_loss_in_pipeline_split"), 1, 0)
	pattern, _ := a.Values["hybrid_layer_pattern"].(string)
	pattern, _, _ = strings.Cut(pattern, "/")
	switch {
	case strings.Contains(pattern, "|"):
		for chunk := range strings.SplitSeq(pattern, "|") {
			counts = append(counts, len(chunk))
		}
	case a.On(layoutKey):
		for _, chunk := range recordedLayout(a) {
			counts = append(counts, strings.Count(chunk, "t"))
		}
	case embedding+loss > 0:
		counts = slices.Repeat([]int{(layers + embedding + loss) / (p.PP * p.VPP)}, p.PP*p.VPP)
		counts[0] -= embedding
		counts[len(counts)-1] -= loss
	case p.PP <= layers:
		stages := make([]int, p.PP)
		stages[0] = a.Size("decoder_first_pipeline_num_layers", 0, args.MaxLayers)
		stages[p.PP-1] = a.Size("decoder_last_pipeline_num_layers", 0, args.MaxLayers)
		left, open := layers-Sum(stages), p.PP-min(stages[0], 1)-min(stages[p.PP-1], 1)
		for i := range stages {
			stages[i] = cmp.Or(stages[i], left/max(open, 1))
		}
		dealt, _ := p.withStages(stages, layers) // no chunks if the stages do not add up
		counts = dealt.ChunkLayers
	}
	return cond.Pick(len(counts) == p.PP*p.VPP && Sum(counts) == layers && slices.Min(counts) >= 0, counts, nil)
}

// RecordedAfterMTP returns the AfterMTP that Megatron's flags describe.
func (p Pipeline) RecordedAfterMTP(a *args.Args) int {
	chunks := recordedLayout(a)
	at := slices.IndexFunc(chunks, func(chunk string) bool { return strings.Contains(chunk, "m") })
	return cond.Pick(at < 0 || len(chunks) != p.PP*p.VPP, 0, len(chunks)-1-at)
}

// maxLayoutText is far longer than a layout of args.MaxLayers.
const maxLayoutText = 1 << 13

// repeats are the two ways in which a layout abbreviates, as in "Et*3|(tt|)*29,m|L". Megatron expands them in this order.
var repeats = []*regexp.Regexp{regexp.MustCompile(`\(([^)]+)\)\*(\d+)`), regexp.MustCompile(`(.)\*(\d+)`)}

// recordedLayout returns the letters of each chunk, or nil. A layout is a string, or lists of words.
func recordedLayout(a *args.Args) (chunks []string) {
	if stages, ok := pickle.AsSlice(a.Values[layoutKey]); ok && len(stages) < maxLayoutText {
		for _, stage := range stages {
			words, _ := pickle.AsSlice(stage)
			var letters strings.Builder
			for _, word := range words[:min(len(words), args.MaxLayers)] {
				letters.WriteString(cond.Text(word == "decoder", "t") + cond.Text(word == "mtp", "m"))
			}
			chunks = append(chunks, letters.String())
		}
		return chunks
	}
	text, _ := a.Values[layoutKey].(string)
	text = strings.ReplaceAll(text, ",", "")
	room := maxLayoutText - len(text)
	for _, repeat := range repeats {
		text = repeat.ReplaceAllStringFunc(text, func(match string) string {
			parts := repeat.FindStringSubmatch(match)
			count, _ := strconv.Atoi(parts[2]) // too many digits give the largest int
			if room -= len(parts[1]) * min(count, maxLayoutText); room < 0 {
				return ""
			}
			return strings.Repeat(parts[1], count)
		})
	}
	if room < 0 || text == "" {
		return nil
	}
	return strings.Split(text, "|")
}
