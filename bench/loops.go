//go:build linux

package main

import (
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// loopCommand makes bench run one bare loop and exit. As a process of its own, a loop pays for its start as moeckpt does.
const loopCommand = "loop"

const outputFiles = 8

// runLoop runs "read DIR...", "upload DIR..." or "copy DIR OUTPUT", and prints the seconds that it took once it was set up.
func runLoop(args []string, out io.Writer) error {
	flags := flag.NewFlagSet(loopCommand, flag.ContinueOnError)
	size := flags.Int("chunk", 1<<20, "the `bytes` in one read")
	workers := flags.Int("workers", runtime.GOMAXPROCS(0), "threads")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() < 2 || *size < 1 || *workers < 1 {
		return errors.New("usage: bench loop [-chunk BYTES] [-workers N] read DIR... | upload DIR... | copy DIR OUTPUT")
	}
	dirs := flags.Args()[1:]
	var work func(worker int, q *queue) error
	var err error
	switch flags.Arg(0) {
	case "read":
		work = func(_ int, q *queue) error { return q.each(make([]byte, *size), func([]byte) error { return nil }) }
	case "upload":
		work, err = uploader(*workers, *size)
	case "copy":
		*workers = max(*workers, outputFiles)
		work, err = copier(dirs[len(dirs)-1], *size)
		dirs = dirs[:len(dirs)-1]
	default:
		err = fmt.Errorf("no loop is called %s; there are read, upload and copy", flags.Arg(0))
	}
	if err != nil {
		return err
	}
	q, err := newQueue(dirs, *size)
	if err != nil {
		return err
	}
	var group errgroup.Group
	start := time.Now()
	for worker := range *workers {
		group.Go(func() error { return work(worker, q) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	_, err = fmt.Fprintln(out, time.Since(start).Seconds())
	return err
}

// A queue deals out the chunks of some files, each once. The files stay open until the process ends.
type queue struct {
	chunks []chunk
	taken  atomic.Int64
}

type chunk struct {
	file         *os.File
	offset, size int64
}

func newQueue(dirs []string, chunkSize int) (*queue, error) {
	q, step := new(queue), int64(chunkSize)
	for _, dir := range dirs {
		files, err := listFiles(dir)
		if err != nil {
			return nil, err
		}
		for name, size := range files {
			file, err := os.Open(filepath.Join(dir, name))
			if err != nil {
				return nil, err
			}
			for offset := int64(0); offset < size; offset += step {
				q.chunks = append(q.chunks, chunk{file, offset, min(step, size-offset)})
			}
		}
	}
	return q, nil
}

// next reads a chunk into buffer. At the end it returns no bytes.
func (q *queue) next(buffer []byte) ([]byte, error) {
	i := int(q.taken.Add(1)) - 1
	if i >= len(q.chunks) {
		return nil, nil
	}
	c := q.chunks[i]
	n, err := c.file.ReadAt(buffer[:c.size], c.offset)
	return buffer[:n], err
}

func (q *queue) each(buffer []byte, use func([]byte) error) error {
	for {
		data, err := q.next(buffer)
		if err != nil || len(data) == 0 {
			return err
		}
		if err := use(data); err != nil {
			return err
		}
	}
}

// copier returns a worker that checksums chunks and appends them to a file in dir. Writes to one file take turns,
// so a worker keeps to one, and reads while its neighbour writes.
func copier(dir string, chunkSize int) (func(int, *queue) error, error) {
	err := os.Mkdir(dir, 0o777)
	var files [outputFiles]*os.File
	var ends [outputFiles]atomic.Int64
	for i := 0; i < len(files) && err == nil; i++ {
		files[i], err = os.Create(filepath.Join(dir, fmt.Sprint(i)))
	}
	return func(worker int, q *queue) error {
		file, end := files[worker%outputFiles], &ends[worker%outputFiles]
		var crc uint32
		return q.each(make([]byte, chunkSize), func(data []byte) error {
			crc = crc32.Update(crc, crc32.IEEETable, data)
			size := int64(len(data))
			_, err := file.WriteAt(data, end.Add(size)-size)
			return err
		})
	}, err
}
