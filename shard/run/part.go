package run

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/shard"
)

// maxParts bounds the journals that each part looks for, so that a slip of the finger is no hang.
const maxParts = 1 << 16

// Part is one process's share of a run. The zero value is all of it.
type Part struct {
	// Index counts from 0.
	Index, Count int

	// A job array's rerun reports only the tasks that run again, so for an array the count and the
	// first task are taken from the run that began the output.
	array     bool
	gaps      bool // the array leaves out some tasks between its first and its last
	firstTask int
}

// ParsePart reads "I/N", or "auto", which finds the process's place in the environment of torchrun,
// a Kubernetes indexed Job, or a Slurm step or job array.
func ParsePart(text string, getenv func(string) string) (Part, error) {
	if strings.EqualFold(text, "auto") {
		return partFromEnvironment(getenv)
	}
	index, count, _ := strings.Cut(text, "/")
	i, errIndex := strconv.Atoi(index)
	n, errCount := strconv.Atoi(count)
	if errIndex != nil || errCount != nil || i < 0 || i >= n || n > maxParts {
		return Part{}, fmt.Errorf("--part %s: want I/N with 0 <= I < N <= %d, or auto", text, maxParts)
	}
	return Part{Index: i, Count: n}, nil
}

func partFromEnvironment(getenv func(string) string) (Part, error) {
	var err error
	number := func(name string) int {
		n, parseErr := strconv.Atoi(getenv(name))
		if (parseErr != nil || n < 0) && err == nil {
			err = fmt.Errorf("--part auto: %s is %q, want a number", name, getenv(name))
		}
		return n
	}
	// SLURM_NTASKS is no evidence of a step: a batch script has it even without srun.
	step := Part{Count: 1}
	inStep := getenv("SLURM_STEP_NUM_TASKS") != ""
	if inStep {
		step = Part{Index: number("SLURM_PROCID"), Count: number("SLURM_STEP_NUM_TASKS")}
	}
	var part Part
	switch {
	case getenv("RANK") != "" && getenv("WORLD_SIZE") != "":
		part = Part{Index: number("RANK"), Count: number("WORLD_SIZE")}
	case getenv("JOB_COMPLETION_INDEX") != "":
		if getenv("JOB_COMPLETIONS") == "" {
			return Part{}, fmt.Errorf("--part auto: Kubernetes does not pass the number of pods; set JOB_COMPLETIONS to the Job's completions")
		}
		part = Part{Index: number("JOB_COMPLETION_INDEX"), Count: number("JOB_COMPLETIONS")}
	case getenv("SLURM_ARRAY_TASK_ID") != "":
		first := number("SLURM_ARRAY_TASK_MIN")
		tasks := number("SLURM_ARRAY_TASK_MAX") - first + 1
		part = Part{
			Index: (number("SLURM_ARRAY_TASK_ID")-first)*step.Count + step.Index,
			Count: tasks * step.Count,
			array: true, firstTask: first * step.Count,
			gaps: getenv("SLURM_ARRAY_TASK_COUNT") != "" && number("SLURM_ARRAY_TASK_COUNT") != tasks,
		}
	case inStep || getenv("SLURM_JOB_ID") != "":
		part = step
	default:
		return Part{}, fmt.Errorf("--part auto: not under srun, a Slurm job array, a Kubernetes indexed Job or torchrun; give --part I/N")
	}
	if err == nil && (part.Index < 0 || part.Index >= part.Count || part.Count > maxParts) {
		err = fmt.Errorf("--part auto: the environment says part %d of %d", part.Index, part.Count)
	}
	return part, err
}

// HasGaps reports whether the part comes from a job array that leaves out some tasks, and so some parts.
func (p Part) HasGaps() bool { return p.gaps }

// within returns the part's place in a run that has already begun.
func (p Part) within(begun identity) (Part, bool) {
	if p.array {
		p.Index, p.Count = p.Index+p.firstTask-begun.FirstTask, begun.Parts
	}
	return p, p.Count == begun.Parts && p.Index >= 0 && p.Index < p.Count
}

// owners deals whole files to parts: the largest first, each to the part that has least.
func owners(files []shard.File, parts int) []int {
	bySize := make([]int, len(files))
	for i := range bySize {
		bySize[i] = i
	}
	slices.SortStableFunc(bySize, func(a, b int) int { return cmp.Compare(files[b].Image.Size, files[a].Image.Size) })
	owner, load := make([]int, len(files)), make([]int64, min(parts, len(files)))
	for _, file := range bySize {
		owner[file] = slices.Index(load, slices.Min(load))
		load[owner[file]] += files[file].Image.Size
	}
	return owner
}
